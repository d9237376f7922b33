"""Records in, tidy tables out. Never imports torch."""
