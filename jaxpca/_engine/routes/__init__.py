"""A file for each route: the matrix that a round solves, and how deflation changes it."""
