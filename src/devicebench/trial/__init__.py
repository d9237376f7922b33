"""A few training steps at one batch size, in a process that may run out of memory."""
