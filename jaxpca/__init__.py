"""Principal component analysis for JAX: fast, differentiable, and never silently wrong."""

from jaxpca._api.ascent import ascent_step, maximize_variance
from jaxpca._api.explain import explain
from jaxpca._api.files import load, save
from jaxpca._api.fit import fit, fit_batch, fit_covariance, fit_moments
from jaxpca._api.matrices import center, covariance, projector, whitening_matrix
from jaxpca._api.moments import init_moments, merge_moments, psum_moments, update_moments
from jaxpca._api.objective import lagrangian, projection_variance, reconstruction_error
from jaxpca._api.stream import fit_stream
from jaxpca._api.transform import components_for_variance, inverse_transform, transform
from jaxpca._api.verify import verify
from jaxpca._base.results import (
    AscentResult,
    Explanation,
    History,
    Info,
    Moments,
    PCAResult,
    Verification,
)

__version__ = "0.1.0"

__all__ = [
    "AscentResult",
    "Explanation",
    "History",
    "Info",
    "Moments",
    "PCAResult",
    "Verification",
    "ascent_step",
    "center",
    "components_for_variance",
    "covariance",
    "explain",
    "fit",
    "fit_batch",
    "fit_covariance",
    "fit_moments",
    "fit_stream",
    "init_moments",
    "inverse_transform",
    "lagrangian",
    "load",
    "maximize_variance",
    "merge_moments",
    "projection_variance",
    "projector",
    "psum_moments",
    "reconstruction_error",
    "save",
    "transform",
    "update_moments",
    "verify",
    "whitening_matrix",
]
