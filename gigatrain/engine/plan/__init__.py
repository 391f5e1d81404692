"""Chooses sweeps, tiles and stores for a graph and a budget. It computes no tensors."""
