"""The parts of scripts/gpu-check. Each is a function that takes a `Report`."""
