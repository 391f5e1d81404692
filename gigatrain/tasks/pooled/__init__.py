"""Tasks that pool each case into a few numbers."""
