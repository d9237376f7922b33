"""Finding, listing and opening datasets. Never imports torch."""
