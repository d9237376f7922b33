"""Scoring saved checkpoints in a fresh process."""
