"""How many components the data supports."""

import math

import numpy as np

_NO_NOISE = 1e-30  # of the last variance


def most_likely_rank(variances: np.ndarray, n: float) -> int:
    """Minka's Laplace approximation ("Automatic choice of dimensionality for PCA", 2000)."""
    variances, d = variances.astype(float) / (variances[0] or 1), len(variances)

    def evidence(k: int) -> float:
        if variances[k - 1] == 0:
            return -math.inf
        # After the rank of the data there is no noise, which is the best that a model can do.
        kept, rest = variances[:k], variances[k:].mean() or _NO_NOISE * variances[k - 1]
        fitted = np.r_[kept, np.full(d - k, rest)]
        i, j = np.nonzero(np.arange(k)[:, None] < np.arange(d))
        curvature = n * (variances[i] - variances[j]) * (1 / fitted[j] - 1 / fitted[i])
        # Turning one of a tied pair into the other changes nothing, so it is evidence of nothing.
        curvature = np.log(curvature[curvature > 0])
        halves = (d - np.arange(k)) / 2
        prior = sum(math.lgamma(h) - h * math.log(math.pi) - math.log(2) for h in halves)
        parameters = len(curvature) + k
        volume = (parameters * math.log(2 * math.pi) - curvature.sum() - k * math.log(n)) / 2
        return prior - n / 2 * np.log(fitted).sum() + volume

    return max(range(1, d), key=evidence, default=0)
