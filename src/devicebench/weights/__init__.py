"""Fetching the published weights that an experiment loads."""
