"""Tables of cases, their splits and their augmentation."""
