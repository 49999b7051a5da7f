"""Keeping a function of a model from getting a wrong derivative where two variances are tied.

`V f(Λ) Vᴴ` is smooth at a tie. But its derivative there has a term that the changes of `V` and `Λ`
cannot carry, and that the fit's rule leaves out. So a function that reads both makes its own
derivative NaN. It sees only the model, in which the fit has drawn each of its ties together.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base.noise import visible_tie_level


def drawn_together(values: Array, widths: Array) -> Array:
    """Falling variances `(..., k)`, in which each tie is close enough for `unless_tied` to see."""
    above, below = values[..., :-1], values[..., 1:]
    is_tied = (below > 0) & (above - below <= jnp.maximum(widths[..., :-1], widths[..., 1:]))
    lift = jnp.maximum(above * (1 - visible_tie_level(values.dtype) / 2) - below, 0)
    return values.at[..., 1:].add(lax.stop_gradient(jnp.where(is_tied, lift, 0)))


@jax.custom_jvp
def unless_tied(variances: Array) -> Array:
    """A model's `variances` `(..., k)`, whose derivative is NaN if two of them are tied."""
    return variances


@unless_tied.defjvp
def _unless_tied_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    rising = jnp.sort(lax.stop_gradient(primals[0]))  # `align` may have changed their order
    below, above = rising[..., :-1], rising[..., 1:]
    is_tied = (below > 0) & (above - below <= visible_tie_level(rising.dtype) * above)
    factor = jnp.where(is_tied.any(-1, keepdims=True), jnp.nan, jnp.ones_like(rising))
    return unless_tied(*primals), tangents[0] * factor
