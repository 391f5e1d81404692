"""The tests of the CUDA path. `scripts/test` runs them on a real GPU, or else on the mock."""
