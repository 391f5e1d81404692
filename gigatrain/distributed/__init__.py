"""Starting, watching and stopping the processes of a command, and sharing out its work."""
