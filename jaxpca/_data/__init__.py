"""What can be decomposed, behind the one interface of `problem`, and the passes over each kind."""
