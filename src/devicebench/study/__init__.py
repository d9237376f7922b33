"""A study file resolved into cells and fingerprints. Never imports torch."""
