"""Principal component analysis for JAX: fast, differentiable, and never silently wrong."""

from jaxpca._ascent import maximize_variance
from jaxpca._fit import fit, fit_batch, fit_covariance
from jaxpca._io import load, save
from jaxpca._moments import fit_moments, init_moments, merge_moments, psum_moments, update_moments
from jaxpca._objective import lagrangian, projection_variance, reconstruction_error
from jaxpca._results import AscentResult, History, Info, Moments, PCAResult, Verification
from jaxpca._spectral import projector, whitening_matrix
from jaxpca._statistics import center, covariance
from jaxpca._stream import fit_stream
from jaxpca._transform import components_for_variance, inverse_transform, transform
from jaxpca._verify import verify

__version__ = "0.1.0"

__all__ = [
    "AscentResult",
    "History",
    "Info",
    "Moments",
    "PCAResult",
    "Verification",
    "center",
    "components_for_variance",
    "covariance",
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
