"""Choosing the techniques that work and pay for one cell."""
