"""`estimate-memory`."""
