"""A scikit-learn estimator, so that changing one import moves a pipeline to the accelerator."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import jax
import numpy as np

import jaxpca
from jaxpca._api.arguments import choice
from jaxpca._api.arrays import as_weights, inspect_values
from jaxpca._api.containers import as_array
from jaxpca._api.fitting import as_hints
from jaxpca._api.frames import as_frame
from jaxpca._api.host import fit_host, moments_of
from jaxpca._api.likelihood import left_out, most_likely_rank, orthonormal
from jaxpca._api.moments import require_room
from jaxpca._base.extras import needs_extra
from jaxpca._base.platforms import platform_of
from jaxpca._engine.problem import Options
from jaxpca._host.rows import HostRows
from jaxpca._host.tiles import eager_platform
from jaxpca._sources.rows import RowSource

with needs_extra("sklearn", "jaxpca.sklearn"):
    from scipy import sparse
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.utils import assert_all_finite, check_array, check_random_state, gen_batches
    from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["PCA"]

# scikit-learn's names, then jaxpca's own. Its approximate solvers are replaced by an exact one.
_SOLVERS = {"full": "svd", "covariance_eigh": "eigh", "arpack": "auto", "randomized": "auto"}
_SOLVERS |= {name: name for name in ("auto", "eigh", "svd", "jacobi", "topk")}
# Up to this many features, `fit` keeps the d×d moments that `partial_fit` continues from.
_RESUMABLE_FEATURES = 1024
_PART_ENTRIES = 2**23  # densified, or widened to float64, at a time
_FORMATS: dict[str, Any] = {"dtype": [np.float64, np.float32], "accept_sparse": "csr"}
_UNREAD = _FORMATS | {"ensure_all_finite": False}


def _precision_of(*arrays: Any) -> contextlib.AbstractContextManager:
    return jax.enable_x64(any(a.dtype == np.float64 for a in arrays))


def _vetted(X: Any) -> Any:
    """Without what scikit-learn's checks would lose in silence: a mask, or the unit of a time."""
    frame = as_frame(X)
    if frame is None:
        parts = (a for a in (X if isinstance(X, list | tuple) else [X]) if hasattr(a, "__array__"))
        masked = any(np.ma.isMaskedArray(np.asanyarray(a)) for a in parts)
        return as_array("X", X) if masked else X
    if frame.has_times:
        as_array("X", X)  # which names the column
    return X


def _parts(x: Any) -> list[slice]:
    return list(gen_batches(x.shape[0], max(1, _PART_ENTRIES // x.shape[1])))


def _dense(x: Any) -> Any:
    return x.toarray() if sparse.issparse(x) else x


def _size(rows: int, count: float, d: int) -> int:
    """`min(n, d)`, where a row of weight 3 counts as three."""
    return min(max(rows, round(count)), d)


def _host_rows(x: Any, weights: Any, dtype: np.dtype) -> HostRows:
    platform = eager_platform() or platform_of(jax.default_backend())
    return HostRows(x, as_weights(weights, x.shape[:1]), dtype, True, platform)


def _moments_of(x: Any, weights: Any, dtype: np.dtype) -> jaxpca.Moments:
    def of_part(part: slice) -> jaxpca.Moments:
        rows = RowSource(_dense(x[part]), None if weights is None else weights[part])
        moments = moments_of(_host_rows(*rows, dtype))
        inspect_values("x", rows, np.isfinite(moments.mean).all())
        return moments

    require_room(x.shape[1], dtype)
    parts = _parts(x) if sparse.issparse(x) else [slice(None)]
    return functools.reduce(jaxpca.merge_moments, map(of_part, parts))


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
    """Extend orthonormal rows to `count`, in a way that depends on their span alone.

    Directions of zero variance are arbitrary. This makes them the same for a repeated row as for
    a weighted one, and however the data was cut into pieces.
    """
    if len(components) == count:
        return components
    random = np.random.default_rng(0).normal(size=(count - len(components), components.shape[1]))
    extra = np.linalg.qr(np.r_[components, random].T)[0].T[len(components) :]
    extra *= np.sign(np.take_along_axis(extra, abs(extra).argmax(1)[:, None], axis=1))
    return np.r_[components, extra.astype(components.dtype)]


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """`sklearn.decomposition.PCA`, computed by jaxpca, with weights and an exact `partial_fit`.

    It takes dense or sparse `(n, d)` data and returns NumPy arrays. float32 is computed in
    float32 and everything else in float64, whatever `jax_enable_x64` says.

    Parameters
    ----------
    n_components : int, float or "mle", optional
        A count, a share of the variance to exceed, or Minka's estimate. The default is all.
    whiten : bool
        Scale the scores to unit variance. Along a component of zero variance they are 0.
    svd_solver : str
        One of scikit-learn's names or of `jaxpca.fit`'s. Every choice is exact.
    random_state : int or RandomState, optional
        Seeds the top-k solver. The answer does not depend on it beyond rounding.
    copy, tol, iterated_power, n_oversamples, power_iteration_normalizer
        Accepted and unused: the data is never changed, and nothing is approximated.

    Attributes
    ----------
    components_ : (k, d) array
    explained_variance_, explained_variance_ratio_, singular_values_ : (k,) array
    mean_ : (d,) array
    noise_variance_ : float
        The mean of the `min(n, d) - k` discarded variances.
    n_components_, n_samples_, n_features_in_ : int
    feature_names_in_ : (d,) array
        If the data had column names.

    Examples
    --------
    >>> from jaxpca.sklearn import PCA
    >>> PCA(0.95).fit_transform(x).shape
    (150, 2)
    """

    _moments: Any  # what partial_fit continues from, or None
    # With metadata routing, weights for a later step pass by, as they do scikit-learn's PCA.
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
        if sparse.issparse(x) or weights is not None:  # a row of weight 0 would hide a NaN
            self._require_finite(x)
        with _precision_of(x), self._naming_faults(x):
            moments: jaxpca.Moments | None
            if sparse.issparse(x) and resumable:
                moments = _moments_of(x, weights, x.dtype)
                model = jaxpca.fit_moments(moments, k, **self._options())
            elif sparse.issparse(x):
                model, moments = self._fit_sparse(x, weights, min(k, n)), None
            else:
                model, held = self._fit_dense(x, weights, min(k, n))
                moments = moments_of(held) if resumable else None
        validate_data(self, X, skip_check_array=True)
        self._moments, self._rows = jax.device_get(moments) if resumable else None, rows
        self._adopt(model, size)
        if self._noise_cancels(size):
            shares = np.ones(n) if weights is None else weights.astype(float)

            def read() -> Iterator[tuple[np.ndarray, np.ndarray]]:
                return ((_dense(x[part]), shares[part]) for part in _parts(x))

            rest = left_out(read, self.mean_, self.components_) / (shares.sum() - 1)
            self.noise_variance_ = float(rest / (size - self.n_components_))
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add the rows `X` `(m, d)`. The result is that of one `fit` of all rows so far."""
        first = not hasattr(self, "_moments")
        x = self._validated(X, reset=first)
        d = x.shape[1]
        weights, k = self._weights(sample_weight, x), self._count_to_fit(d, d)
        if not first and self._moments is None:
            raise ValueError(
                "fit keeps no moments to continue from for wide data or over "
                f"{_RESUMABLE_FEATURES} features. Use partial_fit from the first chunk on."
            )
        with _precision_of(x if first else self._moments.mean):
            moments = _moments_of(x, weights, x.dtype if first else self._moments.mean.dtype)
            moments = moments if first else jaxpca.merge_moments(self._moments, moments)
            rows = x.shape[0] if weights is None else int(np.count_nonzero(weights))
            self._moments, self._rows = jax.device_get(moments), rows + (0 if first else self._rows)
            if moments.count <= 1 + 1e-5:  # there is no variance yet
                return self
            size = _size(self._rows, float(moments.count), d)
            self._adopt(jaxpca.fit_moments(moments, k, **self._options()), size)
            if self._noise_cancels(size):
                variances = np.asarray(jaxpca.fit_moments(moments).explained_variance)
                self.noise_variance_ = float(variances[self.n_components_ : size].mean())
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The scores `(n, k)` of `X` `(n, d)`."""
        check_is_fitted(self)
        x = validate_data(self, _vetted(X), reset=False, **_UNREAD)
        with _precision_of(x, self.components_), self._naming_faults(x):
            return np.array(jaxpca.transform(self._as_model(), x, whiten=self._whitens()))

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The samples `(n, d)` that have the scores `X` `(n, k)`."""
        check_is_fitted(self)
        scores = check_array(X, dtype=[np.float64, np.float32], ensure_min_features=0)
        with _precision_of(scores, self.components_):
            model, whiten = self._as_model(), self._whitens()
            return np.array(jaxpca.inverse_transform(model, scores, whiten=whiten))

    def get_covariance(self) -> np.ndarray:
        """The `(d, d)` covariance of the probabilistic PCA model."""
        return self._spectral_matrix(*self._model_variances())

    def get_precision(self) -> np.ndarray:
        """The `(d, d)` inverse of `get_covariance`."""
        kept, noise = self._invertible_variances()
        return self._spectral_matrix(1 / kept, 1 / noise)

    def score_samples(self, X: Any) -> np.ndarray:
        """The log-likelihood `(n,)` of each row under the probabilistic PCA model."""
        kept, noise = self._invertible_variances()
        x = self._validated(X, reset=False)
        model = dataclasses.replace(
            self._model,
            components=orthonormal(self.components_),
            explained_variance=kept.astype(float),
            mean=self.mean_.astype(float),
        )
        floor = noise if len(kept) < self.n_features_in_ else 0
        with jax.enable_x64(True):
            found = jaxpca.log_likelihood(model, x, floor)
        return np.array(found, np.result_type(x.dtype, self.mean_.dtype))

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

    def _validated(self, X: Any, **options: Any) -> Any:
        return validate_data(self, _vetted(X), **_FORMATS, **options)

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
            sample_weight, ensure_2d=False, dtype=x.dtype, input_name="sample_weight"
        )
        if weights.shape != x.shape[:1]:
            raise ValueError(f"sample_weight must have shape {x.shape[:1]}, got {weights.shape}.")
        return weights

    def _options(self) -> dict[str, Any]:
        self._whitens()
        solver, state = choice("svd_solver", self.svd_solver, list(_SOLVERS)), self.random_state
        key = None if state is None else jax.random.key(check_random_state(state).randint(2**31))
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

    def _fit_dense(self, x: np.ndarray, weights: Any, k: int) -> tuple[jaxpca.PCAResult, HostRows]:
        given, rows = self._options(), _host_rows(x, weights, x.dtype)
        options = Options(solver=given["solver"])
        return fit_host(rows, *as_hints(x.shape, k, options, None, given["key"], None)), rows

    def _fit_sparse(self, x: Any, weights: Any, k: int) -> jaxpca.PCAResult:
        """By "eigh" in the place of "svd", and where iteration leaves a small variance in doubt."""
        options, fit = self._options(), functools.partial(jaxpca.fit, x, k, weights=weights)
        model = None if options["solver"] == "svd" else fit(**options)
        if model is not None and (model.info.converged or np.isnan(model.total_variance)):
            return model
        require_room(min(x.shape), x.dtype)
        return fit(solver="eigh")

    def _adopt(self, model: jaxpca.PCAResult, size: int) -> None:
        model = jax.tree.map(np.array, model)
        if not model.info.converged:
            raise ValueError(
                f"The fit failed, with {model.info}. Is the variance too large for its dtype?"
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
            return np.pad(a[:k], (0, k - len(a[:k])))

        self.explained_variance_ = leading(model.explained_variance)
        self.explained_variance_ratio_ = leading(model.explained_variance_ratio)
        self.singular_values_ = leading(model.singular_values)
        rank = np.count_nonzero(self.explained_variance_)
        self.components_ = _completed(model.components[:rank], k)
        self.mean_, self.n_components_, self.n_samples_ = model.mean, k, round(count)
        rest = max(model.total_variance - self.explained_variance_.sum(), 0)
        self.noise_variance_ = float(rest / (size - k)) if k < size else 0.0
        self._model = dataclasses.replace(model, components=self.components_)

    def _noise_cancels(self, size: int) -> bool:
        """Whether the total less the kept variance has too few digits left to give the noise."""
        rest, digits = 1 - self.explained_variance_ratio_.sum(), np.finfo(self.mean_.dtype).eps
        return self.n_components_ < size and rest < digits**0.25

    def _whitens(self) -> bool:
        if not isinstance(self.whiten, Integral | np.bool_) or self.whiten not in (0, 1):
            raise ValueError(f"whiten must be True or False, got {self.whiten!r}.")
        return bool(self.whiten)

    def _as_model(self) -> jaxpca.PCAResult:
        names = "components", "explained_variance", "mean"
        return dataclasses.replace(self._model, **{n: getattr(self, f"{n}_") for n in names})

    def _model_variances(self) -> tuple[np.ndarray, float]:
        """The probabilistic model's variances along the components, and everywhere else."""
        check_is_fitted(self)
        excess = np.maximum(self.explained_variance_ - self.noise_variance_, 0)
        # With `whiten`, scikit-learn's model stretches each component by its standard deviation.
        excess = excess * self.explained_variance_ if self._whitens() else excess
        return excess + self.noise_variance_, self.noise_variance_

    def _invertible_variances(self) -> tuple[np.ndarray, float]:
        kept, noise = self._model_variances()
        if not kept.all() or (noise == 0 and len(kept) < self.n_features_in_):
            raise np.linalg.LinAlgError(
                "The model's covariance is singular. Choose n_components below the data's rank."
            )
        return kept, noise if len(kept) < self.n_features_in_ else float(kept[0])

    def _spectral_matrix(self, kept: np.ndarray, elsewhere: float) -> np.ndarray:
        basis = orthonormal(self.components_)
        outside = np.eye(self.n_features_in_) - basis.T @ basis
        return ((basis.T * kept) @ basis + elsewhere * outside).astype(self.mean_.dtype)
