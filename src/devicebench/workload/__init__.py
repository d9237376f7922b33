"""A task on a device: what checking, tuning, training and evaluation all build."""
