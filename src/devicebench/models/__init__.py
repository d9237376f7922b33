"""Building models, importing a user's file, and loading weights."""
