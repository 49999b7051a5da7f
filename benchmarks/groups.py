"""`fit_groups` beside a NumPy loop, and beside `vmap` over masks or padding."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxpca
from benchmarks.timing import race, seconds

# Rows, columns, groups and components. Each row's group is drawn at random.
WORKLOADS = [(1_000_000, 3, 50_000, 3), (100_000, 64, 100, 8)]
_MOST_MASKED = 10**9  # entries; masks take the time of one pass for each group


def by_a_loop(x: np.ndarray, labels: np.ndarray, k: int) -> list[tuple]:
    order = np.argsort(labels)
    found = []
    for rows in np.split(x[order], np.bincount(labels).cumsum()[:-1]):
        y = rows - rows.mean(0)
        values, vectors = np.linalg.eigh(y.T @ y / max(len(y) - 1, 1))
        found.append((values[: -k - 1 : -1], vectors[:, : -k - 1 : -1]))
    return found


def _masked(x: jax.Array, mask: jax.Array, k: int) -> tuple:
    y = (x - mask @ x / mask.sum()) * mask[:, None]
    values, vectors = jnp.linalg.eigh(y.T @ y / (mask.sum() - 1))
    return values[: -k - 1 : -1], vectors[:, : -k - 1 : -1]


@functools.partial(jax.jit, static_argnums=(2, 3))
def by_masks(x: jax.Array, labels: jax.Array, groups: int, k: int) -> tuple:
    return jax.vmap(lambda i: _masked(x, (labels == i).astype(x.dtype), k))(jnp.arange(groups))


@functools.partial(jax.jit, static_argnums=3)
def _padded(x: jax.Array, places: jax.Array, mask: jax.Array, k: int) -> tuple:
    return jax.vmap(functools.partial(_masked, k=k))(x[places], mask.astype(x.dtype))


def by_padding(x: jax.Array, labels: np.ndarray, k: int) -> tuple:
    sizes = np.bincount(labels)
    mask = np.arange(sizes.max()) < sizes[:, None]
    places = np.zeros(mask.shape, np.int32)
    places[mask] = np.argsort(labels)
    return _padded(x, places, mask, k)


def groups(turns: int) -> Iterator[dict[str, Any]]:
    for n, d, count, k in WORKLOADS:
        random = np.random.default_rng(0)
        labels = random.integers(count, size=n, dtype=np.int32)
        host = random.normal(size=(n, d)) / np.sqrt(1 + np.arange(d))
        host = (host + 10 * random.normal(size=(count, d))[labels]).astype(np.float32)
        x, placed = jax.device_put((host, labels))
        ours = functools.partial(jaxpca.fit_groups, n_components=k, n_groups=count)
        calls = {
            "ours": functools.partial(ours, x, placed),
            "under jit": functools.partial(jax.jit(ours), x, placed),
        }
        first = seconds(calls["ours"])
        peers = {
            "NumPy loop": functools.partial(by_a_loop, host, labels, k),
            "vmap, padded": functools.partial(by_padding, x, labels, k),
        }
        if n * d * count <= _MOST_MASKED:
            peers["vmap, masked"] = functools.partial(by_masks, x, placed, count, k)
        ms = race(calls | peers, turns)
        best = min(peers, key=ms.__getitem__)
        exact = np.array([values for values, _ in by_a_loop(host.astype(float), labels, k)])
        found = np.array([call().explained_variance for call in calls.values()])
        error = float((abs(found - exact) / exact[:, :1]).max())
        yield {
            "rows": f"{n:,}×{d} in {count:,} groups, k = {k}",
            "ms": ms["ours"],
            "ms under jit": ms["under jit"],
            "fastest peer": best,
            "its ms": ms[best],
            "ratio": ms[best] / ms["ours"],
            "ratio under jit": ms[best] / ms["under jit"],
            "first call s": first,
            "error": error,
            "promise": "kept" if error <= 1e-5 else "BROKEN",
            "peers": {name: ms[name] for name in peers},
        }
