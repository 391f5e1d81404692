"""What is kept on disk: runs with their checkpoints and models, and output folders."""
