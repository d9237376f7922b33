"""One run: its epochs, checkpoints and record."""
