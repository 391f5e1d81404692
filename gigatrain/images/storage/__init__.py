"""Reads pixels from files and arrays, through a disk cache where there is no random access."""
