"""The study file: its keys, their spellings, and reading it."""
