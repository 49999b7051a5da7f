"""The public functions, a family to a file, and the checks of their arguments."""
