"""Training: the cases of a study, one step, and the loop over epochs."""
