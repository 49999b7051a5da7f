"""Follow the principal subspace of a layer's activations while the layer trains."""

import jax
import jax.numpy as jnp
from sklearn.datasets import load_digits

import jaxpca

digits = load_digits()
x, labels = jnp.asarray(digits.data / 16, jnp.float32), jax.nn.one_hot(digits.target, 10)
weights = (jax.random.normal(jax.random.key(0), (64, 256)) / 8, jnp.zeros((256, 10)))


def activations(weights):
    return jnp.tanh(x @ weights[0])


def loss(weights):
    return -(jax.nn.log_softmax(activations(weights) @ weights[1]) * labels).sum(1).mean()


def step(state, _):
    weights, previous = state
    weights = jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights))
    # Starting from the last answer saves steps, and keeps each component pointing the same way.
    model = jaxpca.fit(activations(weights), 4, solver="topk", init=previous)
    overlap = (model.components * previous).sum(1).min()
    return (weights, model.components), (model.explained_variance_ratio.sum(), overlap, model.info)


first = jaxpca.fit(activations(weights), 4, solver="topk")
_, (shares, overlaps, info) = jax.lax.scan(step, (weights, first.components), length=100)
print(f"Share of the variance in 4 components: {shares[0]:.1%} at first, {shares[-1]:.1%} at last")
print(f"Least overlap of a component with its predecessor: {overlaps.min():.4f}")
print(
    f"Solver steps: {first.info.steps} from a cold start, {info.steps.mean():.1f} from a warm one"
)
