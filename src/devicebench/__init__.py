"""Compare devices by training the same models on each."""
