"""Result folders side by side: one report of all, or a gate between two. Never imports torch."""
