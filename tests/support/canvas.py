"""An in-memory sink for the feature maps that a module returns."""

import numpy as np


class Canvas:
    def __init__(self, shape, dtype):
        self.values, self.writes = np.zeros(shape, dtype), 0

    def __getitem__(self, index):
        return self.values[index]

    def write(self, region, values):
        self.values[(slice(None), *(slice(*span) for span in region))] = values
        self.writes += 1
