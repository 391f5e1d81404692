"""Translation: predicts an image from an image."""
