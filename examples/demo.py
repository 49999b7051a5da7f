"""PCA of handwritten digits, then of 200,000 small data sets at once."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import jaxpca

x = jnp.asarray(load_digits().data, jnp.float32)  # a JAX array takes the compiled kernels
model = jaxpca.fit(x, 10)

print(f"Digits: {x.shape[0]} images of {x.shape[1]} pixels\n")
print(jaxpca.explain(x, 10), end="\n\n")
print("component  variance   share  cumulative")
shares = np.asarray(model.explained_variance_ratio)
for i, variance in enumerate(model.explained_variance.tolist()):
    print(f"{i + 1:9}  {variance:8.2f}  {shares[i]:6.1%}  {shares[: i + 1].sum():10.1%}")
error = float(jaxpca.reconstruction_error(model.components, x))
print(f"\nReconstruction error: {error:.2f}, of a total variance of {model.total_variance:.2f}")

batch = jax.random.normal(jax.random.key(0), (200_000, 16, 3))
jax.block_until_ready(jaxpca.fit_batch(batch))  # the first call compiles
start = time.perf_counter()
models = jax.block_until_ready(jaxpca.fit_batch(batch))
milliseconds = 1e3 * (time.perf_counter() - start)
(device,) = models.components.devices()
print(f"\nBatch: {len(batch):,} PCAs of 16×3 in {milliseconds:.1f} ms")
print(f"All converged: {bool(models.info.converged.all())}")
print(f"Device: {device.device_kind} ({device.platform})")
