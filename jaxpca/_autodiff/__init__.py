"""Derivative rules. They use a solver's answer and never look inside the solver."""
