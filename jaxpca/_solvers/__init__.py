"""The eigensolvers, and the iterations of the ascent and of incomplete rows."""
