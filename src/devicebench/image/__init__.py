"""Building or pulling the container image."""
