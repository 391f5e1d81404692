"""Training, run folders, estimates and prediction over files."""
