"""What the Snakefile needs besides its rules. Never imports torch."""
