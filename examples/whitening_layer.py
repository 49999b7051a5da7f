"""Train a small classifier through a whitening layer.

Its hidden features start with tied variances, where the gradient of a hand-written `eigh` is NaN.
"""

import jax
import jax.numpy as jnp
from sklearn.datasets import load_digits

import jaxpca

digits = load_digits()
x, labels = jnp.asarray(digits.data / 16, jnp.float32), jax.nn.one_hot(digits.target, 10)
start = jaxpca.fit(x, 16)
weights = {
    "hidden": start.components.T / jnp.sqrt(start.explained_variance),  # exactly white features
    "output": jnp.zeros((16, 10)),
}


def logits(weights):
    hidden = jaxpca.center(x @ weights["hidden"])
    return hidden @ jaxpca.whitening_matrix(hidden, ridge=1e-4) @ weights["output"]


def loss(weights):
    return -(jax.nn.log_softmax(logits(weights)) * labels).sum(1).mean()


@jax.jit
def step(weights):
    value, gradient = jax.value_and_grad(loss)(weights)
    return jax.tree.map(lambda w, g: w - 2 * g, weights, gradient), value


for i in range(201):
    weights, value = step(weights)
    if i % 50 == 0:
        print(f"step {i:3}  loss {value:.3f}")
accuracy = float((logits(weights).argmax(1) == digits.target).mean())
print(f"Training accuracy: {accuracy:.1%}")
