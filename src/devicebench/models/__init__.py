"""Building models, loading their weights, and checking them before long jobs."""
