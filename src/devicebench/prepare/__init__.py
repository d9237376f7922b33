"""Turning any dataset into one format: uint8 images, labels and class names."""
