"""One file or folder for each command. Their flags are in `cli`."""
