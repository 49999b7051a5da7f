"""Eigensolvers, one to a file, behind the interface in `solver`."""
