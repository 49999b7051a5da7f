"""A scikit-learn estimator, so that changing one import moves a pipeline to the accelerator."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import jax
import numpy as np

import jaxpca
from jaxpca._base.extras import needs_extra
from jaxpca._base.noise import resolution_level
from jaxpca._base.results import assemble
from jaxpca._base.signs import orient
from jaxpca._input.arguments import choice
from jaxpca._input.containers import as_array
from jaxpca._input.frames import as_frame
from jaxpca._input.placement import require_room_for_squares
from jaxpca._input.rowwise import by_numpy
from jaxpca._input.table import as_table
from jaxpca._model.projection import LOG_DENSITY, Axes, Q, RowFunction
from jaxpca._model.rank import most_likely_rank
from jaxpca._numpy.directions import completed
from jaxpca._numpy.scatter import empty_moments

with needs_extra("sklearn", "jaxpca.sklearn"):
    from scipy import sparse
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.utils import assert_all_finite, check_array, check_random_state
    from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["PCA"]

# scikit-learn's solvers trade accuracy for speed. "auto" has both, so it stands for them all.
_SOLVERS = dict.fromkeys(["auto", "full", "covariance_eigh", "arpack", "randomized"], "auto")
_SOLVERS |= {name: name for name in ("eigh", "svd", "jacobi", "topk")}
# Up to this many features, `fit` keeps the d×d moments that `partial_fit` continues from.
_RESUMABLE_FEATURES = 1024
# Arrays of these dtypes are not converted, since jaxpca reads them a block at a time.
_DTYPES = [np.dtype(code) for code in "dfe?" + np.typecodes["AllInteger"]]
_UNREAD: dict[str, Any] = {"dtype": _DTYPES, "accept_sparse": "csr", "ensure_all_finite": False}


def _dtype_of(*arrays: Any) -> np.dtype:
    """scikit-learn's rule: float32 is kept, and all else becomes float64."""
    return np.dtype("float32" if all(a.dtype == np.float32 for a in arrays) else "float64")


@contextlib.contextmanager
def _computing_in(dtype: np.dtype) -> Iterator[None]:
    """The estimator takes and returns NumPy arrays, so each of its transfers is meant."""
    with jax.enable_x64(dtype == np.float64), jax.transfer_guard("allow"):
        yield


def _in_float64(function: RowFunction, model: Any, x: Any, noise: float = 0) -> np.ndarray:
    """Of each row, on the host: a TPU has no float64."""
    with jax.enable_x64(True):
        return by_numpy(function, Axes.of(model, np.float64(noise)), as_table(x, as_held=True))


def _in_numpy(result: Any) -> Any:
    return jax.tree.map(np.array, result)


def _vetted(X: Any) -> Any:
    """Without what scikit-learn's checks would lose in silence: a mask, or the unit of a time."""
    frame = as_frame(X)
    if frame is None:
        parts = (a for a in (X if isinstance(X, list | tuple) else [X]) if hasattr(a, "__array__"))
        masked = any(np.ma.isMaskedArray(np.asanyarray(a)) for a in parts)
        return as_array("X", X) if masked else X
    if any(dtype.is_temporal() for dtype in frame.schema.values()):
        as_array("X", X)  # which names the column
    return X


def _size(rows: int, count: float, d: int) -> int:
    """`min(n, d)`, where a row of weight 3 counts as three."""
    return min(max(rows, round(count)), d)


def _model_of(components: Any, variances: Any, mean: Any, dtype: Any) -> jaxpca.PCAResult:
    """A model with only the fields that its functions of each row read."""
    fields = {"components": components, "explained_variance": variances, "mean": mean}
    fields["scale"] = np.ones_like(mean)
    return assemble(jaxpca.PCAResult, {name: np.asarray(a, dtype) for name, a in fields.items()})


def _orthonormal(components: np.ndarray) -> np.ndarray:
    """The same rows up to sign, orthonormal in float64, so that no large score leaks out."""
    return np.linalg.qr(components.T.astype(float))[0].T


def _is_resolved(model: jaxpca.PCAResult) -> bool:
    """Whether moments, which hold a rounded covariance, have kept the digits of every variance."""
    shares = model.explained_variance_ratio
    return bool(shares[-1] > resolution_level(shares.dtype) * shares[0])


def _with_matrices(moments: Any, change: Callable[[np.ndarray], np.ndarray]) -> jaxpca.Moments:
    names = "_matrix", "_matrix_error"
    return dataclasses.replace(moments, **{name: change(getattr(moments, name)) for name in names})


def _packed(matrix: np.ndarray) -> np.ndarray:
    """The lower triangle of a symmetric matrix, or one zero for a matrix of zeros."""
    return matrix[np.tri(len(matrix), dtype=bool)] if matrix.any() else matrix[0, :1]


def _unpacked(packed: np.ndarray, d: int) -> np.ndarray:
    if packed.ndim == 2:  # the first release's pickles hold it whole
        return packed
    matrix, lower = np.empty((d, d), packed.dtype), np.tri(d, dtype=bool)
    matrix[lower] = matrix.T[lower] = packed
    return matrix


def _completed(components: np.ndarray, count: int) -> np.ndarray:
    """Directions of zero variance are arbitrary, so they are made from the span of the others.

    They are then the same for a repeated row as for a weighted one, and for any chunks.
    """
    if len(components) == count:
        return components
    extra = completed(components.astype(float), count)[len(components) :]
    return np.concatenate([components, orient(extra)], dtype=components.dtype)


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """`sklearn.decomposition.PCA`, computed by jaxpca, with weights and an exact `partial_fit`.

    It takes dense or sparse `(n, d)` data and returns NumPy arrays. float32 is computed in
    float32 and everything else in float64, whatever `jax_enable_x64` says.

    Parameters
    ----------
    n_components : int, float or "mle", optional
        A count, a share of the variance to exceed, or Minka's estimate. The default is all.
    whiten : bool
        Whether to scale the scores to unit variance. Along a component of no variance they are 0.
    svd_solver : str
        A solver of `jaxpca.fit`. scikit-learn's names are taken too, and all mean "auto".
    random_state : int or RandomState, optional
        It seeds the top-k solver. The answer does not depend on it beyond rounding.
    copy, tol, iterated_power, n_oversamples, power_iteration_normalizer
        These have no effect, because the data is never changed and nothing is approximated.

    Attributes
    ----------
    components_ : (k, d) array
        The methods read the fitted attributes, so those may be edited or set by hand.
    explained_variance_, explained_variance_ratio_, singular_values_ : (k,) array
    mean_ : (d,) array
    noise_variance_ : float
        The mean of the `min(n, d) - k` discarded variances.
    n_components_, n_samples_, n_features_in_ : int
    feature_names_in_ : (d,) array
        It is set only if the data had column names.

    Examples
    --------
    >>> from jaxpca.sklearn import PCA
    >>> PCA(0.95).fit_transform(x).shape
    (150, 2)
    """

    _moments: Any  # what partial_fit continues from, or None
    # With metadata routing, we ignore weights for a later step, as scikit-learn's PCA does.
    __metadata_request__fit: ClassVar = {"sample_weight": False}
    __metadata_request__partial_fit: ClassVar = {"sample_weight": False}

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        copy: bool = True,
        whiten: bool = False,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.copy = copy
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit `X` `(n, d)`. `sample_weight` `(n,)` holds frequencies."""
        x = check_array(_vetted(X), estimator=self, input_name="X", ensure_min_samples=2, **_UNREAD)
        (n, d), weights = x.shape, self._weights(sample_weight, x)
        if weights is not None and weights.sum() <= 1 + 1e-6:
            raise ValueError(
                f"sample_weight holds frequencies, so its sum must be above 1, got "
                f"{weights.sum()}. They may not be all zero. Rescale probabilities to sum to n."
            )
        rows = n if weights is None else int(np.count_nonzero(weights))
        size = _size(rows, n if weights is None else weights.sum(), d)
        k = self._count_to_fit(size, d)
        resumable = d <= min(_RESUMABLE_FEATURES, max(n, 64))
        if weights is not None:  # a row of weight 0 would hide a NaN
            self._require_finite(x)
        dtype, moments, model = _dtype_of(x), None, None
        with _computing_in(dtype), self._naming_faults(x):
            if resumable:
                moments = jaxpca.update_moments(empty_moments(d, dtype), x, weights=weights)
            if moments and self._options()["solver"] == "auto":
                model = _in_numpy(jaxpca.fit_moments(moments, k))
            # Data of 16 bits or fewer was multiplied with digits to spare.
            if model is None or (x.dtype.itemsize >= 4 and not _is_resolved(model)):
                model = self._fit_rows(x, weights, min(k, n))
            self._adopt(model, size, dtype)
            if self._noise_cancels(size):
                self.noise_variance_ = self._measured_noise(x, weights, size)
            moments = _in_numpy(moments)
        validate_data(self, X, skip_check_array=True)
        if moments:  # one chunk needs no compensated sum, and a pickle is half the size without
            moments = dataclasses.replace(moments, _matrix_error=np.zeros_like(moments._matrix))
        self._moments, self._rows = moments, rows
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add the rows `X` `(m, d)`. The result is that of one `fit` of all rows so far."""
        first = not hasattr(self, "_moments")
        x = validate_data(self, _vetted(X), reset=first, **_UNREAD)
        self._require_finite(x)
        d = x.shape[1]
        weights, k = self._weights(sample_weight, x), self._count_to_fit(d, d)
        if not first and self._moments is None:
            raise ValueError(
                "fit keeps no moments to continue from for wide data or over "
                f"{_RESUMABLE_FEATURES} features. Use partial_fit from the first chunk on."
            )
        dtype = _dtype_of(x if first else self._moments.mean)
        with _computing_in(dtype):
            moments = jaxpca.init_moments(d) if first else self._moments
            moments = jaxpca.update_moments(moments, x, weights=weights)
            rows = x.shape[0] if weights is None else int(np.count_nonzero(weights))
            self._moments, self._rows = _in_numpy(moments), rows + (0 if first else self._rows)
            count = float(self._moments.count)
            if count <= 1 + 1e-5:  # there is no variance yet
                return self
            size = _size(self._rows, count, d)
            self._adopt(jaxpca.fit_moments(moments, k, **self._options()), size, dtype)
            if self._noise_cancels(size):
                variances = np.asarray(jaxpca.fit_moments(moments).explained_variance)
                self.noise_variance_ = float(variances[self.n_components_ : size].mean())
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The scores `(n, k)` of `X` `(n, d)`."""
        check_is_fitted(self)
        x = validate_data(self, _vetted(X), reset=False, **_UNREAD)
        with self._naming_faults(x):
            return self._project(jaxpca.transform, x)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The samples `(n, d)` that have the scores `X` `(n, k)`."""
        check_is_fitted(self)
        scores = check_array(X, dtype=_DTYPES, ensure_min_features=0)
        return self._project(jaxpca.inverse_transform, scores)

    def get_covariance(self) -> np.ndarray:
        """The `(d, d)` covariance of the probabilistic PCA model."""
        return self._spectral_matrix(*self._spectrum())

    def get_precision(self) -> np.ndarray:
        """The `(d, d)` inverse of `get_covariance`."""
        basis, kept, noise = self._invertible_spectrum()
        return self._spectral_matrix(basis, 1 / kept, 1 / noise)

    def score_samples(self, X: Any) -> np.ndarray:
        """The log-likelihood `(n,)` of each row under the probabilistic PCA model."""
        basis, kept, noise = self._invertible_spectrum()
        x, mean = validate_data(self, _vetted(X), reset=False, **_UNREAD), np.asarray(self.mean_)
        model = _model_of(basis, kept, mean, float)
        floor = noise if len(kept) < len(mean) else 0
        with self._naming_faults(x):
            return _in_float64(LOG_DENSITY, model, x, floor).astype(_dtype_of(x, mean))

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-likelihood of the rows."""
        return float(self.score_samples(X).mean())

    def __getstate__(self) -> dict[str, Any]:
        """The moments are most of a pickle, so it holds them without what symmetry repeats."""
        state = dict(super().__getstate__())
        if state.get("_moments") is not None:
            state["_moments"] = _with_matrices(state["_moments"], _packed)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if getattr(self, "_moments", None) is not None:
            d = len(self._moments.mean)
            self._moments = _with_matrices(self._moments, lambda a: _unpacked(a, d))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "components_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = True
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _require_finite(self, x: Any) -> None:
        assert_all_finite(x, estimator_name=type(self).__name__, input_name="X")

    @contextlib.contextmanager
    def _naming_faults(self, x: Any) -> Iterator[None]:
        """jaxpca finds NaN and inf without a pass of its own. They get scikit-learn's message."""
        try:
            yield
        except ValueError:
            self._require_finite(x)
            raise

    def _weights(self, sample_weight: Any, x: Any) -> np.ndarray | None:
        if sample_weight is None:
            return None
        if isinstance(sample_weight, Real):
            sample_weight = np.full(x.shape[0], sample_weight)
        weights = check_array(
            sample_weight, ensure_2d=False, dtype=_dtype_of(x), input_name="sample_weight"
        )
        if weights.shape != x.shape[:1]:
            raise ValueError(f"sample_weight must have shape {x.shape[:1]}, got {weights.shape}.")
        return weights

    def _options(self) -> dict[str, Any]:
        self._whitens()
        solver, state = choice("svd_solver", self.svd_solver, list(_SOLVERS)), self.random_state
        key = None
        if state is not None:  # a raw key, since making a typed one would compile
            key = np.array([0, check_random_state(state).randint(2**31)], np.uint32)
        return {"solver": _SOLVERS[solver], "key": key}

    def _count_to_fit(self, size: int, d: int) -> int:
        wanted = self.n_components
        if isinstance(wanted, Integral) and not isinstance(wanted, bool):
            if 0 <= int(wanted) <= size:
                return max(int(wanted), 1)
        elif wanted in (None, "mle") or (isinstance(wanted, Real) and 0 < float(wanted) < 1):
            if wanted == "mle" and size < d:
                raise ValueError("n_components='mle' needs n_samples >= n_features.")
            return size
        raise ValueError(
            f"n_components={wanted!r} must be a count between 0 and min(n_samples, n_features)="
            f"{size}, a fraction between 0 and 1, 'mle' or None."
        )

    def _fit_rows(self, x: Any, weights: Any, k: int) -> jaxpca.PCAResult:
        """Sparse data takes "eigh" in the place of "svd", and where an iteration falls short."""
        options = self._options() | {"weights": weights}
        if not sparse.issparse(x):
            return jaxpca.fit(x, k, **options)
        if options["solver"] != "svd":
            model = jaxpca.fit(x, k, **options)
            variances = np.asarray(model.explained_variance)
            is_real = np.asarray(model.explained_variance_ratio) > 0
            underflows = (is_real & (variances < np.finfo(variances.dtype).tiny)).any()
            # No other solver can mend a variance that is out of range.
            if model.info.converged or underflows or np.isnan(variances).any():
                return model
        size = min(x.shape)
        advice = "Use fewer features, or svd_solver='auto' and fewer components."
        require_room_for_squares(size, _dtype_of(x), f"The dense {size}×{size} arrays", advice)
        return jaxpca.fit(x, k, solver="eigh", weights=weights)

    def _adopt(self, model: jaxpca.PCAResult, size: int, dtype: np.dtype) -> None:
        model = _in_numpy(model)
        if not model.info.converged:
            raise ValueError(
                f"The fit failed, with {model.info}. Is the variance out of its dtype's range?"
            )
        count, wanted = float(model.n_samples), self.n_components
        if wanted is None:
            k = size
        elif isinstance(wanted, str):
            k = most_likely_rank(model.explained_variance, count)
        elif isinstance(wanted, Integral):
            k = int(wanted)
        else:
            k = min(size, 1 + int((model.explained_variance_ratio.cumsum() <= wanted).sum()))

        def leading(a: np.ndarray) -> np.ndarray:
            return np.concatenate([a[:k], np.zeros(k - len(a[:k]))], dtype=dtype)

        self.explained_variance_ = leading(model.explained_variance)
        self.explained_variance_ratio_ = leading(model.explained_variance_ratio)
        self.singular_values_ = leading(model.singular_values)
        rank = np.count_nonzero(self.explained_variance_)
        self.components_ = _completed(model.components[:rank].astype(dtype), k)
        self.mean_ = model.mean.astype(dtype)
        self.n_components_, self.n_samples_ = k, round(count)
        rest = max(model.total_variance - self.explained_variance_.sum(), 0)
        self.noise_variance_ = float(rest / (size - k)) if k < size else 0.0

    def _noise_cancels(self, size: int) -> bool:
        """Whether the total less the kept variance has too few digits left to give the noise."""
        rest, digits = 1 - self.explained_variance_ratio_.sum(), np.finfo(self.mean_.dtype).eps
        return self.n_components_ < size and rest < digits**0.25

    def _measured_noise(self, x: Any, weights: Any, size: int) -> float:
        """From the residuals, and 0 if those are only rounding."""
        n, k = x.shape[0], self.n_components_
        basis = _orthonormal(self.components_)
        model = _model_of(basis, self.explained_variance_, self.mean_, float)
        weighted = np.ones(n) if weights is None else weights.astype(float)
        rest = float(weighted @ _in_float64(Q, model, x) / (weighted.sum() - 1))
        if rest < resolution_level(self.mean_.dtype) * self.explained_variance_[0]:
            # It may be rounding alone, and then a fit calls the next variance 0.
            variances = np.asarray(self._fit_rows(x, weights, min(k + 1, n)).explained_variance)
            rest = rest if variances[-1] else 0.0
        return rest / (size - k)

    def _whitens(self) -> bool:
        if not isinstance(self.whiten, Integral | np.bool_) or self.whiten not in (0, 1):
            raise ValueError(f"whiten must be True or False, got {self.whiten!r}.")
        return bool(self.whiten)

    def _variances(self) -> np.ndarray:
        variances = np.asarray(self.explained_variance_)
        if variances.shape != (len(self.components_),):
            raise ValueError(
                f"components_ has {len(self.components_)} rows, but explained_variance_ has the "
                f"shape {variances.shape}. Cut both alike."
            )
        return variances

    def _project(self, function: Callable[..., jax.Array], a: Any) -> np.ndarray:
        components, whiten = np.asarray(self.components_), self._whitens()
        variances = self._variances() if whiten else np.ones(len(components))
        dtype = _dtype_of(a, components)
        model = _model_of(components, variances, self.mean_, dtype)
        with _computing_in(dtype):
            return np.array(function(model, a, whiten=whiten))

    def _spectrum(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The probabilistic model's axes, its variances along them, and that everywhere else."""
        check_is_fitted(self)
        components, variances = np.asarray(self.components_, float), self._variances().astype(float)
        noise = float(self.noise_variance_)
        excess = np.maximum(variances - noise, 0)
        if self._whitens():  # scikit-learn then stretches each component by its standard deviation
            excess *= variances
        if np.allclose(components @ components.T, np.eye(len(components)), rtol=0, atol=1e-4):
            return _orthonormal(components), excess + noise, noise
        # They were edited, as by a varimax rotation of the loadings.
        loadings = np.sqrt(excess)[:, None] * components
        _, deviations, basis = np.linalg.svd(loadings, full_matrices=False)
        return basis, deviations**2 + noise, noise

    def _invertible_spectrum(self) -> tuple[np.ndarray, np.ndarray, float]:
        basis, kept, noise = self._spectrum()
        is_whole = len(basis) == basis.shape[1]
        if not kept.all() or (noise == 0 and not is_whole):
            raise np.linalg.LinAlgError(
                "The model's covariance is singular. Choose n_components below the data's rank."
            )
        return basis, kept, float(kept[0]) if is_whole else noise

    def _spectral_matrix(self, basis: np.ndarray, kept: np.ndarray, elsewhere: float) -> np.ndarray:
        outside = np.eye(basis.shape[1]) - basis.T @ basis
        matrix = (basis.T * kept) @ basis + elsewhere * outside
        return matrix.astype(_dtype_of(np.asarray(self.components_)))
