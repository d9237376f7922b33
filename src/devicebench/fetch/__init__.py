"""Finding a dataset's original files, on mirrors or on disk."""
