"""Using trained models: predictions, their scores and their features."""
