"""Types and helpers that know nothing of PCA's algorithms."""
