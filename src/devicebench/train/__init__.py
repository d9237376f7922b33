"""One run: the epoch loop, its clock and its checkpoints."""
