"""Deleting the results that a study no longer names."""
