"""Runs a module tile by tile: capture → graph → plan → sweep. Knows tensors only."""
