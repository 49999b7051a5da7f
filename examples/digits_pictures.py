"""Draw the digits' variances, scores and ascent into digits.png."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import jaxpca
from jaxpca import plot

digits = load_digits()
x = digits.data.astype(np.float32)
model = jaxpca.fit(x, 10)

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(14, 4), layout="constrained")
plot.scree(model, ax=left)
plot.scores(model, x, labels=digits.target, ax=middle)
plot.convergence(jaxpca.maximize_variance(x, 4, history=True), ax=right)
figure.savefig("digits.png", dpi=90)
print("Wrote digits.png")
