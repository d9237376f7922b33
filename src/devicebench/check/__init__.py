"""A small batch through a task, before any long job."""
