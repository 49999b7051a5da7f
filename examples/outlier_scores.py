"""Learn what handwritten zeros look like, and score new images by how little they fit."""

import jax
import numpy as np
from sklearn.datasets import load_digits

import jaxpca

digits = load_digits()
x, is_zero = digits.data.astype(np.float32), digits.target == 0
known, held_out, others = x[is_zero][::2], x[is_zero][1::2], x[~is_zero]

model = jaxpca.fit(known)
model = jaxpca.truncate(model, jaxpca.components_for_variance(model, 0.7))
noise = jaxpca.noise_variance(model, known)


@jax.jit
def scores(rows):
    return {
        "T²": jaxpca.hotelling_t2(model, rows),  # extreme along the components
        "Q": jaxpca.q_residual(model, rows),  # far from them
        "-log p": -jaxpca.log_likelihood(model, rows, noise),  # both together
    }


# Rows that were fitted score too well, so the limits come from others of their kind.
limits = {name: np.quantile(values, 0.95) for name, values in scores(held_out).items()}
caught = {name: float((values > limits[name]).mean()) for name, values in scores(others).items()}
print(f"{len(model.components)} components. At limits that pass 95% of the zeros:")
for name, share in caught.items():
    print(f"{name:>7} flags {share:.1%} of the other digits")
