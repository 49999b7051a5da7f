"""The public functions with their programs, a family to a file."""
