"""Downloading what a study needs, on the submitting host."""
