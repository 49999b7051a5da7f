"""Eigensolvers: forward only, one to a file. Eigenvectors are rows, with `V S = Λ V`."""
