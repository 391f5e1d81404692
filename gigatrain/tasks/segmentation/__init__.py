"""Segmentation: predicts a class for each pixel."""
