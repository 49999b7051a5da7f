"""Principal component analysis for JAX: fast, batched, differentiable and accurate in float32."""

from jaxpca._api.ascent import (
    ascent_step,
    lagrangian,
    maximize_variance,
    power_step,
    projection_variance,
    reconstruction_error,
)
from jaxpca._api.eigenpairs import eigenpairs
from jaxpca._api.files import load, save
from jaxpca._api.fit import explain, fit, fit_batch
from jaxpca._api.given import fit_covariance, fit_kernel
from jaxpca._api.groups import fit_groups
from jaxpca._api.matrices import center, covariance, matrix_function, projector, whitening_matrix
from jaxpca._api.missing import fit_missing, impute
from jaxpca._api.model import align, components_for_variance, principal_angles, summary, truncate
from jaxpca._api.moments import (
    fit_moments,
    fit_stream,
    init_moments,
    merge_moments,
    psum_moments,
    update_moments,
)
from jaxpca._api.transform import (
    hotelling_t2,
    inverse_transform,
    log_likelihood,
    noise_variance,
    q_residual,
    transform,
)
from jaxpca._api.verify import verify
from jaxpca._base.results import (
    AscentResult,
    Eigenpairs,
    Explanation,
    History,
    Info,
    KernelPCAResult,
    Moments,
    PCAResult,
    Sketch,
    Summary,
    Verification,
)

__version__ = "0.1.0"

__all__ = [
    "AscentResult",
    "Eigenpairs",
    "Explanation",
    "History",
    "Info",
    "KernelPCAResult",
    "Moments",
    "PCAResult",
    "Sketch",
    "Summary",
    "Verification",
    "align",
    "ascent_step",
    "center",
    "components_for_variance",
    "covariance",
    "eigenpairs",
    "explain",
    "fit",
    "fit_batch",
    "fit_covariance",
    "fit_groups",
    "fit_kernel",
    "fit_missing",
    "fit_moments",
    "fit_stream",
    "hotelling_t2",
    "impute",
    "init_moments",
    "inverse_transform",
    "lagrangian",
    "load",
    "log_likelihood",
    "matrix_function",
    "maximize_variance",
    "merge_moments",
    "noise_variance",
    "power_step",
    "principal_angles",
    "projection_variance",
    "projector",
    "psum_moments",
    "q_residual",
    "reconstruction_error",
    "save",
    "summary",
    "transform",
    "truncate",
    "update_moments",
    "verify",
    "whitening_matrix",
]
