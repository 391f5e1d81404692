"""One file per task: its targets, loss, metrics and predictions."""
