"""What the public functions run: their compiled programs, and the choice of implementation."""
