"""Principal component analysis for JAX: fast, differentiable, and never silently wrong."""

from jaxpca._fit import fit, fit_batch, fit_covariance
from jaxpca._results import Info, PCAResult
from jaxpca._statistics import center, covariance
from jaxpca._transform import components_for_variance, inverse_transform, transform
