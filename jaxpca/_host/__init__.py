"""NumPy data, which is read a tile at a time and so compiles for a few sizes only."""
