"""Training's speed and memory across batch sizes."""
