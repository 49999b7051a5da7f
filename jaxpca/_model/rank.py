"""How many components the data supports."""

import math

import numpy as np


def most_likely_rank(variances: np.ndarray, n: float) -> int:
    """Minka's Laplace approximation ("Automatic choice of dimensionality for PCA", 2000)."""
    variances, d = variances.astype(float) / (variances[0] or 1), len(variances)

    def evidence(k: int) -> float:
        if variances[k - 1] == 0:
            return -math.inf
        kept, rest = variances[:k], max(variances[k:].mean(), 1e-15)
        fitted = np.r_[kept, np.full(d - k, rest)]
        i, j = np.nonzero(np.arange(k)[:, None] < np.arange(d))
        with np.errstate(divide="ignore"):
            curvature = np.log(n * (variances[i] - variances[j]) * (1 / fitted[j] - 1 / fitted[i]))
        halves = (d - np.arange(k)) / 2
        prior = sum(math.lgamma(h) - h * math.log(math.pi) - math.log(2) for h in halves)
        volume = ((len(i) + k) * math.log(2 * math.pi) - curvature.sum() - k * math.log(n)) / 2
        return prior - n / 2 * np.log(fitted).sum() + volume

    return max(range(1, d), key=evidence, default=0)
