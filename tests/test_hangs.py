"""Programs that could deadlock or crawl, each in a new process on two cores, with a time limit."""

import os
import subprocess
import sys

import pytest

from tests.reference import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It sets the number of cores.")

START = """
import os
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import jax, jaxpca, numpy as np
x = np.random.default_rng(0).normal(size=(400, 64, 40)).astype("f4")
def sharded(x, devices):
    mesh = jax.make_mesh((devices,), ("elements",), (jax.sharding.AxisType.Auto,))
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P("elements")))
"""

PROGRAMS = {
    "a sharded batch": """
jax.config.update("jax_num_cpu_devices", 4)
for batch in sharded(x, 2), sharded(x, 4):
    assert all(np.all(jaxpca.fit_batch(batch).info.converged) for _ in range(30))
""",
    "vmap of verify": """
directions = np.linalg.svd(x[:200] - x[:200].mean(1, keepdims=True))[2][:, :8]
verify = jax.jit(jax.vmap(jaxpca.verify))
assert all(np.all(verify(directions, x[:200]).certified) for _ in range(30))
""",
    "the gradient of two sharded fits": """
jax.config.update("jax_num_cpu_devices", 2)
def loss(*batches):
    return sum(jaxpca.fit_batch(batch).components.sum() for batch in batches)
gradient, batches = jax.jit(jax.grad(loss, (0, 1))), (sharded(x[:40], 2), sharded(x[40:80], 2))
assert all(np.isfinite(gradient(*batches)).all() for _ in range(30))
""",
    "two fits in one program": """
x, y = np.random.default_rng(0).normal(size=(2, 64, 256, 64))
both = jax.jit(lambda *data: [jaxpca.fit_batch(a).info.converged.all() for a in data])
assert all(all(both(x, y)) for _ in range(30))
""",
    "containers that never yield a number": """
import pytest
from jax.experimental.sparse import BCOO
class Annotated:  # as AnnData, whose every row is a matrix of its own kind
    def __init__(self, rows=100): self.shape = rows, 5000
    def __len__(self): return self.shape[0]
    def __getitem__(self, rows): return Annotated(np.arange(len(self))[rows].size)
sparse = BCOO.fromdense(np.eye(100, 5000, dtype="f4"))
for data, advice in [(sparse, "todense"), (Annotated(), r"Annotated.*\\.X")] * 30:
    for call in jaxpca.covariance, lambda a: jaxpca.fit_batch([a, a]), jaxpca.fit_stream:
        with pytest.raises(TypeError, match=advice):
            call(data)
""",
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", PROGRAMS)
def test_finishes(name):
    command = [sys.executable, "-c", START + PROGRAMS[name]]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=120)
