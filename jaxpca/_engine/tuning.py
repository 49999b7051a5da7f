"""The thresholds at which plans change, for each platform.

Each stays only while removing it costs over 10% on some workload of `python -m benchmarks`, whose
`sweep` looks for cliffs between them. The CPU's were measured on two x86-64 cores and the GPU's on
an H200. The TPU's come from compiling alone.
"""

from typing import NamedTuple

from jaxpca._base.linalg import MOST_MATRICES
from jaxpca._base.platforms import Platform

MB = 2**20
NEVER = 2**31


class Tuning(NamedTuple):
    unblocked_bytes: int  # data this small is taken whole, by the plan that compiles soonest
    # A pass over the data.
    block_bytes: int  # centred at a time,
    max_blocks: int  # unless that makes more blocks than this
    strips_below: int  # columns; the library sums wider products in short runs by itself
    panels_from: int  # the side from which a product's lower left quarter is skipped
    split_from: int  # the side from which float32 is multiplied as three bfloat16 terms
    # Batches.
    tile_bytes: int  # data solved at a time
    max_tile: int  # elements in one call of the platform's own solver
    fused_entries: int  # of an element, that XLA keeps in one kernel
    entrywise_up_to: int  # columns
    tridiagonal_up_to: int  # the size of the matrix times k
    jacobi_up_to: int  # the size, as the solver of a batch's fallback
    # The top-k solver.
    topk_from: int  # the size,
    topk_share: float  # and the widest Krylov block as a share of it
    depth: int  # above 2, ties that outnumber a block take several times the steps
    matrix_free_from: int  # the size over (width + 16) from which no matrix is formed
    exact_up_to: int  # the size up to which a direct solver finishes a failed iteration


CPU = Tuning(
    unblocked_bytes=16 * MB,
    block_bytes=2 * MB,  # flat from 1 to 4 MB
    max_blocks=NEVER,
    strips_below=64,
    panels_from=257,
    split_from=NEVER,
    tile_bytes=MB,  # with 2 MB, batches of 16 columns are 15% slower
    max_tile=4000,  # arrays of 4,096 elements compete for the same cache sets
    fused_entries=48,  # XLA allows a kernel 96 operands
    entrywise_up_to=10,
    tridiagonal_up_to=576,  # equal to LAPACK for all pairs of 24×24
    jacobi_up_to=32,
    topk_from=256,
    topk_share=1 / 10,  # 1.25 times as fast as eigh for 64 pairs of 1,024
    depth=1,  # from cold as fast as 2, and a warm start stops a block sooner
    matrix_free_from=36,  # forming 2,048 columns is about equal to iterating on 48 vectors
    exact_up_to=4096,  # it reserves several square arrays
)

GPU = Tuning(
    unblocked_bytes=8 * MB,
    block_bytes=64 * MB,
    max_blocks=5,  # temporaries are then 28% of the input
    strips_below=NEVER,
    panels_from=192,
    split_from=192,  # 1.2 times as fast at 256 columns, and 0.6 times at 32
    tile_bytes=512 * MB,
    max_tile=MOST_MATRICES,
    fused_entries=96,
    entrywise_up_to=4,  # 16 columns take minutes to compile
    tridiagonal_up_to=64,  # faster than cuSOLVER for 4 pairs of 16×16, and slower at 64×64
    jacobi_up_to=128,
    topk_from=2048,  # about equal to eigh at 784
    topk_share=1 / 24,
    depth=2,
    matrix_free_from=100,
    exact_up_to=8192,
)

# The error of split products has been measured only on NVIDIA's tensor cores.
ROCM = GPU._replace(split_from=NEVER)

TPU = GPU._replace(
    max_blocks=10,
    panels_from=NEVER,
    split_from=NEVER,
    tile_bytes=16 * MB,  # a million 16×3 elements in one piece take minutes to compile
    max_tile=2**12,  # small matrices are padded to 128 columns
    tridiagonal_up_to=0,
    jacobi_up_to=4096,
    topk_from=257,  # above 256, eigh is a long recursion that takes minutes to compile
    topk_share=1 / 5,
    matrix_free_from=36,
    exact_up_to=0,
)

TUNING: dict[Platform, Tuning] = {"cpu": CPU, "gpu": GPU, "rocm": ROCM, "tpu": TPU}

# The same on every platform, because they decide the shapes that the derivative rule gets.
GRAM_FROM = 9  # columns; below it even wide data is quickest through its covariance
BASIS_UP_TO = 1024  # the size up to which derivatives use a full eigendecomposition
# A matrix-free ascent is bound by memory, and takes about as long for each component as forming
# the covariance of this many columns.
ASCENT_FORMS_UP_TO = 400
