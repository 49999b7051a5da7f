"""What can be decomposed, behind the one interface of `source`, and the passes over each kind."""
