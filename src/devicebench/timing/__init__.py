"""Short timings after the repeats, until each speed-up is known well enough. Only `measure` imports torch."""
