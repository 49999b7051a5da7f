"""Every tuning threshold, with the measurement behind it.

CPU figures are for 2 cores of an Intel Xeon (Ice Lake) with JAX 0.10.2, and GPU figures for an
NVIDIA H200 with JAX 0.11.2. The TPU's values come from compiling alone.
Shapes are named as in `python -m benchmarks`, whose `sweep` looks for cliffs between them.
"""

from typing import NamedTuple

import jax

from jaxpca._platforms import Platform

KB, MB = 2**10, 2**20
ALWAYS = 2**31
_NEW_XLA = jax.__version_info__ >= (0, 12)


class Tuning(NamedTuple):
    # A pass over the data.
    block_bytes: int  # centred at a time,
    max_blocks: int  # unless that makes more blocks than this
    max_rows: int
    exact_mean_bytes: int  # data this small is not sampled for its mean
    strip: int  # terms that one product may sum: an outlier rounds away those that follow it
    short_strip: int  # the same where rounding costs most: under 8 columns, and on tensor cores
    strips_below: int  # products with a side this long cut their own sums short
    panels_from: int  # the side from which the lower triangle is skipped
    panel_width: int  # about, in two to four panels
    panel_skew: int  # added to a width that is a multiple of 64
    split_from: int  # the side from which a block or more of float32 is split into bfloat16
    eigh_by_qr_up_to: int  # the size of a single matrix
    # Batches.
    members_bytes: int  # data centred at a time
    max_members: int
    entrywise_up_to: int  # columns
    fused: range  # columns, in float32
    transposed_up_to: int  # columns
    chunk_bytes: int  # matrices solved at a time
    min_chunk: int  # members, while they fit in `members_bytes`
    max_chunk: int  # members in one call of the platform's own solver
    lanes_from: int  # members from which solving across the batch pays
    tridiagonal_up_to: int  # for k up to a quarter of the size
    full_tridiagonal_up_to: int  # for any k
    own_reduction_up_to: int
    jacobi_up_to: int  # as the careful solver
    # The top-k solver.
    batch_topk_from: int
    topk_from: int  # the size of the matrix,
    topk_share: float  # and the largest block as a share of it
    depth: int  # above 2, ties that outnumber the block can keep the solver from stopping
    quiet_up_to: int  # the size of a search space whose eigh wakes no other threads
    matrix_free_from: int  # the size over (block + 16) from which no matrix is formed
    fallback_up_to: int  # the size up to which an exact solver stands by


CPU = Tuning(
    block_bytes=2 * MB,  # tall: within 5% from 1 to 4 MB
    max_blocks=ALWAYS,
    max_rows=8192,  # skinny: 81 ms with 1,024 rows, 34 to 42 with 8,192, and no less above
    exact_mean_bytes=0,  # small: no gain
    strip=1024,  # skinny with JAX 0.12.1: 68 ms, against 91 with 256 and 96 with no strips
    short_strip=256,  # an outlier costs 5e-5 of λ₁ at d = 2 without, and under 1e-6 from d = 8
    strips_below=64 if _NEW_XLA else 8,  # skinny with JAX 0.10.2: 67 ms in strips and 34 without
    panels_from=64,  # 400,000×64: 40 ms in 2 panels against 51 whole; skinny: 47 against 32
    panel_width=96,  # tall: 137 ms in 2 panels, 106 in 3 and 230 in 4; images: equal from 4 to 7
    panel_skew=0 if _NEW_XLA else 16,  # 30,000×512: 48 ms against 62; no gain with JAX 0.12.1
    split_from=ALWAYS,
    eigh_by_qr_up_to=0,
    members_bytes=8 * MB,
    max_members=ALWAYS,
    entrywise_up_to=10,  # 48×10: 16 ms against 21 fused; batch8: 52 against 63 transposed
    fused=range(0) if _NEW_XLA else range(11, 21),  # batch16: 36 ms against 43; slower in 0.12.1
    transposed_up_to=10,  # 400×4: 12 ms against 26 untransposed; equal from 24 columns
    chunk_bytes=256 * KB,  # batch16: within 5% from 128 KB to 2 MB
    min_chunk=64,  # batch64: 76 ms with 16, 71 with 32 and 65 with 64
    max_chunk=4096,  # normals: 48 ms, and 63 with 2,048 or 16,384
    lanes_from=16,
    tridiagonal_up_to=96,  # k = d/8 against LAPACK: 2.1× as fast at d = 48, 0.8× at 128
    full_tridiagonal_up_to=20,  # k = d against LAPACK: 2.9× at d = 12, 1× at 24, 0.3× at 48
    own_reduction_up_to=32,  # d = 24: 7.9 ms against 9.3 with LAPACK's
    jacobi_up_to=32,
    batch_topk_from=384,  # 32 of 512×128: 2.4 times as slow as eigh
    topk_from=128,  # 20,000×128 with k = 4: 8.4 ms against 13 with eigh
    topk_share=1 / 10,  # 1.25× as fast as eigh at d = 1,024 with k = 64
    depth=1,  # from cold as fast as 2, and a warm start stops a block sooner
    # OpenBLAS's threads spin for 0.1 s after a call, on the cores that XLA needs. Fitted in a loop,
    # wide takes 155 ms with them and 105 without, and tall 215 and 160.
    quiet_up_to=64,
    matrix_free_from=36,  # square, where it is 32: 408 ms formed and 442 matrix-free
    fallback_up_to=4096,  # it reserves several d×d arrays
)

GPU = Tuning(
    block_bytes=64 * MB,
    max_blocks=5,  # skinny: 0.65 ms to centre against 0.73 in 10; temporaries are 28% of the input
    max_rows=ALWAYS,
    exact_mean_bytes=64 * MB,  # spares the host a round trip
    strip=1024,  # skinny's products: 0.75 ms with 512, 0.71 with 1,024 and 1.4 with 4,096
    short_strip=512,  # tall, split: residuals of 6e-7, and 2e-6 with 2,048
    strips_below=ALWAYS,
    panels_from=192,  # tall's products: 8.2 ms whole and 7.1 in 2 panels; images: 21 and 15 in 3
    panel_width=128,
    panel_skew=0,
    split_from=192,  # tall: 6.9 ms against 8.5; images: 18 against 26; skinny: 3.6 against 2.1
    eigh_by_qr_up_to=32,  # small: 0.57 ms against 0.88, and a fifth of the residual
    members_bytes=512 * MB,  # batch64: 6.6 ms against 7.2 with 96 MB
    max_members=2**19,  # normals in one piece need 2.6 times their size in temporaries
    entrywise_up_to=4,
    fused=range(1, 5),  # normals: 3.4 ms against 3.9 entrywise; batch16 takes 100 s to compile
    transposed_up_to=8,  # batch16: 3.4 ms against 3.2 untransposed
    chunk_bytes=256 * MB,
    min_chunk=1,
    max_chunk=2**16,  # cuSOLVER's batched solver fails on 200,000 members in one call
    lanes_from=1024,
    tridiagonal_up_to=16,  # against cuSOLVER, batch16: 3.4 ms and 4.3; batch64: 8.1 and 6.6
    full_tridiagonal_up_to=8,  # batch8: 4.0 ms against 9.3
    own_reduction_up_to=ALWAYS,  # cuSOLVER reduces members one by one: batch64 takes 257 ms
    jacobi_up_to=128,  # cuSOLVER's SVD takes larger members one by one
    batch_topk_from=2048,
    topk_from=2048,  # images: about equal to eigh; tall: 10.3 ms against 6.9
    topk_share=1 / 24,
    depth=2,
    quiet_up_to=0,
    matrix_free_from=100,  # wide, where it is 51: the whole fit takes 16 ms with a Gram matrix
    fallback_up_to=8192,
)

TPU = GPU._replace(
    max_blocks=10,
    strip=512,
    panels_from=ALWAYS,
    split_from=ALWAYS,
    eigh_by_qr_up_to=0,
    members_bytes=96 * MB,
    entrywise_up_to=0,
    transposed_up_to=32,
    chunk_bytes=2 * MB,  # a million 16×3 members in one piece take over 2 minutes to compile
    max_chunk=2**12,  # small matrices are padded to 128 columns
    tridiagonal_up_to=0,
    full_tridiagonal_up_to=0,
    jacobi_up_to=ALWAYS,  # its SVD is no more accurate than its eigh
    batch_topk_from=257,
    topk_from=257,  # above 256, eigh is a long recursion that takes minutes to compile
    topk_share=1 / 5,
    matrix_free_from=36,
    fallback_up_to=0,
)

TUNING: dict[Platform, Tuning] = {"cpu": CPU, "gpu": GPU, "tpu": TPU}

# The same on every platform, because they decide the shapes that the derivative rule gets.
GRAM_FROM = 9  # columns; below it even wide data is quickest through its covariance
BASIS_UP_TO = 1024  # the size up to which derivatives use a full eigendecomposition
# A matrix-free ascent is bound by memory, and takes about as long for each component as forming
# the covariance of this many columns.
ASCENT_FORMS_UP_TO = 400
