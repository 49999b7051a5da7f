"""Train a small classifier through a whitening layer, and evaluate it with running statistics.

Its hidden features start with tied variances, where the gradient of a hand-written `eigh` is NaN.
"""

import jax
import jax.numpy as jnp
from sklearn.datasets import load_digits

import jaxpca

digits = load_digits()
x, labels = jnp.asarray(digits.data / 16, jnp.float32), jnp.asarray(digits.target)
train, test = slice(1500), slice(1500, None)
start = jaxpca.fit(x[train], 16)
weights = {
    "hidden": start.components.T / jnp.sqrt(start.explained_variance),  # exactly white features
    "output": jnp.zeros((16, 10)),
}


def logits(weights, rows, moments):
    white = jaxpca.whitening_matrix(moments, ridge=1e-4, ddof=0)
    return (rows @ weights["hidden"] - moments.mean) @ white @ weights["output"]


def loss(weights, rows, labels):
    """In training, a minibatch is whitened by its own moments, and the gradient sees that."""
    own = jaxpca.update_moments(jaxpca.init_moments(16), rows @ weights["hidden"])
    chances = jax.nn.log_softmax(logits(weights, rows, own))
    return -chances[jnp.arange(len(rows)), labels].mean()


@jax.jit
def step(weights, running, rows, labels):
    value, gradient = jax.value_and_grad(loss)(weights, rows, labels)
    running = jaxpca.update_moments(running, rows @ weights["hidden"], decay=0.9)
    return jax.tree.map(lambda w, g: w - g, weights, gradient), running, value


running = jaxpca.init_moments(16)
for i in range(301):
    chosen = jax.random.choice(jax.random.key(i), 1500, (256,), replace=False)
    weights, running, value = step(weights, running, x[chosen], labels[chosen])
    if i % 100 == 0:
        print(f"step {i:3}  loss {value:.3f}")

# In evaluation the running moments whiten, so that no row's answer depends on the others.
accuracy = float((logits(weights, x[test], running).argmax(1) == labels[test]).mean())
fitted = float((logits(weights, x[train], running).argmax(1) == labels[train]).mean())
print(f"Accuracy: {fitted:.1%} on the training rows, and {accuracy:.1%} on the others")
