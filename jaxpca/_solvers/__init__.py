"""A file for each eigensolver, and the iterations of the ascent and of incomplete rows."""
