"""Turns a module and its arguments into a graph, by a run on fake tensors."""
