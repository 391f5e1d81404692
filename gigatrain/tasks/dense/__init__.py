"""What the tasks with an output for each pixel share."""
