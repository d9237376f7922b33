"""How fast, and with which techniques, a cell's model answers requests."""
