"""One run: the epoch loop, its clock, checkpoints and ranks."""
