"""A file's pyramid levels, and the choice of a level for a resolution."""
