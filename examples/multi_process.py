"""One PCA of rows that are spread over several processes. On one machine, run:

python examples/multi_process.py 0 2 & python examples/multi_process.py 1 2
"""

import argparse

import jax
import numpy as np

import jaxpca

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("process", type=int)
parser.add_argument("processes", type=int)
parser.add_argument("--coordinator", default="127.0.0.1:29500", help="the address of process 0")
args = parser.parse_args()

jax.distributed.initialize(
    args.coordinator,
    args.processes,
    args.process,
    coordinator_bind_address=args.coordinator,
    cluster_detection_method="deactivate",
)

# Each process makes, or would read, only its own rows.
rng = np.random.default_rng(args.process)
own_rows = (rng.normal(size=(4000, 8)) * np.arange(8, 0, -1) + args.process).astype(np.float32)
# The processes split the rows, and the devices of each split the columns.
mesh = jax.make_mesh((args.processes, jax.local_device_count()), ("rows", "columns"))
sharding = jax.NamedSharding(mesh, jax.P("rows", "columns"))
x = jax.make_array_from_process_local_data(sharding, own_rows)


@jax.jit
def step(x):
    model = jaxpca.fit(x, 3)
    return model, jaxpca.principal_angles(jaxpca.power_step(model, x), model)


model, angles = step(x)  # every process gets the whole model
print("Variances:", *np.asarray(model.explained_variance))
print("A power step turns the components by", np.asarray(angles).max())
jax.distributed.shutdown()
