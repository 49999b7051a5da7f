"""Climb the projected variance by gradient ascent, and compare the answer with that of `fit`."""

import numpy as np
from sklearn.datasets import load_digits

import jaxpca

x = load_digits().data.astype(np.float32)
model = jaxpca.fit(x, 4)
ascent = jaxpca.maximize_variance(x, 4)

chords = np.linalg.norm(ascent.components - model.components, axis=1)
angles = 2 * np.arcsin(chords / 2)
print("component  angle (rad)  multiplier  variance")
for i, angle in enumerate(angles):
    multiplier, variance = ascent.explained_variance[i], model.explained_variance[i]
    print(f"{i + 1:9}  {angle:11.1e}  {multiplier:10.3f}  {variance:8.3f}")
report = jaxpca.verify(ascent, x)
print(report)
