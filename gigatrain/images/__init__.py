"""Lazy images and their files. Knows no network."""
