"""One PCA of rows that are spread over several processes. On one machine, run:

python examples/multi_process.py 0 2 & python examples/multi_process.py 1 2
"""

import argparse

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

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
own_rows = (rng.normal(size=(4000, 5)) * [5, 4, 3, 2, 1] + args.process).astype(np.float32)
mesh = jax.make_mesh((jax.device_count(),), ("rows",))
x = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("rows")), own_rows)

model = jaxpca.fit(x, 3)  # every process gets the whole model
print("Variances:", *np.asarray(model.explained_variance))
jax.distributed.shutdown()
