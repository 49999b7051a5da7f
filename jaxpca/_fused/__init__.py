"""A whole small PCA in one kernel: one body of mathematics, and the back ends that run it."""
