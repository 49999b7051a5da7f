"""The results that users hold: frozen pytrees with keyword-only fields."""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, Self, TypeVar, dataclass_transform

import jax
import numpy as np
from jax import Array

from jaxpca._base.floats import split_float
from jaxpca._base.host import is_concrete, on_host
from jaxpca._base.noise import is_far_from_zero
from jaxpca._base.printing import Findings, brief, in_words, one_line, table_of_components

T = TypeVar("T")
Names = tuple[Any, ...]  # of columns


def static(default: Any, init: bool = True) -> Any:
    """A field that is part of the tree's structure and not an array."""
    return dataclasses.field(default=default, init=init, metadata={"static": True})


def tuples(value: Any) -> Any:
    return tuple(map(tuples, value)) if isinstance(value, list) else value


def assemble(cls: type[T], fields: dict[str, Any]) -> T:
    """A result with these fields, as unpickling makes it. The others have their defaults."""
    result: Any = object.__new__(cls)
    result.__setstate__(fields)
    return result


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(static,))
def record(*shown: str) -> Callable[[type[T]], type[T]]:
    """Make a class a frozen, keyword-only dataclass and an exportable pytree, printing `shown`."""

    def make(cls: Any) -> type[T]:
        cls.__module__ = "jaxpca"  # so that pickles do not name a private module
        cls.__repr__ = functools.partialmethod(one_line, shown) if shown else cls.__repr__
        made = dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)
        fields = dataclasses.fields(made)
        arrays = [field.name for field in fields if not field.metadata.get("static")]
        defaults = {field.name: field.default for field in fields if field.metadata.get("static")}
        keys = [jax.tree_util.GetAttrKey(name) for name in arrays]

        def flatten(result: Any) -> tuple[list, tuple]:
            children = [getattr(result, name) for name in arrays]
            return children, tuple([getattr(result, name) for name in defaults])

        def flatten_with_keys(result: Any) -> tuple[list, tuple]:
            children, statics = flatten(result)
            return list(zip(keys, children, strict=True)), statics

        def unflatten(statics: tuple, children: Any) -> Any:
            state = dict(zip(arrays, children, strict=False))
            return assemble(made, state | dict(zip(defaults, statics, strict=True)))

        def deserialize(data: bytes) -> tuple:
            stored = tuples(json.loads(data))
            return stored + tuple(defaults.values())[len(stored) :]  # earlier releases had fewer

        # `register_dataclass` would refuse the fields that `__init__` does not take.
        jax.tree_util.register_pytree_with_keys(made, flatten_with_keys, unflatten, flatten)
        return jax.export.register_pytree_node_serialization(
            made,
            serialized_name=f"jaxpca.{cls.__name__}",
            serialize_auxdata=lambda static: json.dumps(static).encode(),
            deserialize_auxdata=deserialize,
        )

    return make


def _keep_low_digits(model: Any, mean: Any, axes: Any) -> None:
    """Give a model of 32 bits a leaf for what JAX would round from a NumPy `mean` of 64."""
    if not on_host(mean) or mean.dtype not in (np.float64, np.complex128):
        return
    if not hasattr(axes, "dtype") or axes.dtype not in (np.float32, np.complex64):
        return
    with np.errstate(all="ignore"):
        remainder = split_float(mean, np.complex64 if mean.dtype.kind == "c" else np.float32)[1]
    if model.mean_remainder is not None or remainder.any():
        vars(model)["mean_remainder"] = np.nan_to_num(remainder)


class Result:
    """What is made by its constructor, from a tree's leaves or from a pickle, alike."""

    def __post_init__(self) -> None:
        pass

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()


class Batched(Result):
    """A result that is indexed like an array, on its batch axes alone."""

    _own_axes: ClassVar[int] = 0  # the fewest that any array has after the batch axes

    def __getitem__(self, index: Any) -> Self:
        smallest = min(jax.tree.leaves(self), key=np.ndim)
        batch = smallest.shape[: smallest.ndim - self._own_axes]
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(np.array(part) if isinstance(part, list) else part for part in parts)
        # JAX would clamp an index that is out of range, and NumPy raises an error.
        known = tuple(
            part if is_concrete(part) or not hasattr(part, "shape") else slice(None)
            for part in parts
        )
        try:
            np.broadcast_to(False, batch)[known]
        except IndexError as error:
            name = type(self).__name__
            raise IndexError(f"This {name} has batch axes of shape {batch}: {error}") from None

        def picked(a: Any) -> Any:
            return a[(*parts, *[slice(None)] * (a.ndim - len(batch)))]

        return jax.tree.map(picked, self)

    def __iter__(self) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} is not iterable. Read its fields by name, or index a batch."
        )


@record("converged", "steps", "residual")
class Info(Batched):
    """Whether a solver succeeded, and how accurate its answer is.

    Attributes
    ----------
    converged : bool array
        It is false after bad input, and whenever the answer falls short of the promised accuracy,
        as when an iterative solver ran out of steps.
    steps : int array
        The number of steps of an iterative solver, or of Jacobi sweeps. A direct solver has 0.
    residual : float array
        The largest `‖Cv - λv‖ / λ₁` over the components, and 0 for constant data. For wide data
        solved through the Gram matrix, it is measured on that matrix. For a sketch it is a bound.

    Examples
    --------
    >>> bool(jaxpca.fit(x, 2).info.converged)
    True
    """

    converged: Array
    steps: Array
    residual: Array


@record("components", "explained_variance_ratio", "n_samples", "info")
class PCAResult(Batched):
    """A fitted model, or a batch of them.

    After `fit_batch`, `fit_groups` or `vmap`, every array has the batch axes first. Index the
    result on those axes to get some of its models, as in `models[3]` or `models[:, 0]`.

    Attributes
    ----------
    components : (k, d) array
        Orthonormal rows, by falling variance. The largest entry of each is real and positive.
    explained_variance : (k,) array
        The variance along each component. One that is only rounding noise is exactly 0.
    explained_variance_ratio : (k,) array
        Each variance as a share of `total_variance`.
    singular_values : (k,) array
        The singular values of the centred, scaled and weighted data.
    mean : (d,) array
        The mean of each column, or zeros with `center=False`. It is a NumPy array of float64 if
        the data was float64 or integers on the host, and float32 would lose digits that matter.
    mean_remainder : (d,) array or None
        For such a mean, what rounding it to float32 loses. JAX's transformations do round it, and
        every function of the model then adds this back. An ordinary model has None.
    scale : (d,) array
        The numbers that the columns were divided by. They are ones with `scale=False`.
    total_variance : float array
        The sum of the variances of all `d` columns, after scaling.
    n_samples : float array
        The number of rows, or the sum of their weights.
    ddof : number
        The variances were divided by `n_samples - ddof`.
    centered : bool
        Whether the mean was subtracted.
    allows_missing : bool
        Whether `transform` and the per-row scores take NaN as a missing entry, as they do for a
        model from `fit_missing`. Otherwise it is bad input. This field and the two before it are
        static: they are part of the pytree's structure, and are no arrays.
    info : Info
    feature_names : tuple or None
        The column names, if the data was a frame that had some. They are static too.

    Examples
    --------
    >>> jaxpca.fit(x, 2).components.shape
    (2, 4)
    """

    components: Array
    explained_variance: Array
    explained_variance_ratio: Array
    singular_values: Array
    mean: Array
    scale: Array
    total_variance: Array
    n_samples: Array
    info: Info
    ddof: float = static(1)
    centered: bool = static(True)
    allows_missing: bool = static(default=False)
    feature_names: Names | None = static(default=None)
    mean_remainder: Array | None = None
    # Labels such as 0, 1, 2, which only show an order. `dataclasses.replace` drops them.
    _default_names: Names | None = static(default=None, init=False)

    def __post_init__(self) -> None:
        _keep_low_digits(self, self.mean, self.components)


PER_COMPONENT = "components", "explained_variance", "explained_variance_ratio", "singular_values"


@record("scores", "explained_variance_ratio", "n_samples", "info")
class KernelPCAResult(Batched):
    """The answer of `fit_kernel`. For a batch, every array has the batch axes first.

    Attributes
    ----------
    scores : (n, k) array
        Those of the training rows. The largest of each column is real and positive.
    explained_variance : (k,) array
        The variance of each column of scores.
    explained_variance_ratio : (k,) array
        The same as a share of `total_variance`. For an indefinite kernel, the shares may add up to
        more than 1.
    coefficients : (k, n) array
        The scores of new rows are their centred kernel times `coefficients.conj().T`.
    kernel_mean : (n,) array
        The mean of each column of the training kernel. It is 0 with `center=False`, and NaN for a
        row of weight 0. Like the mean of a `PCAResult`, it may be a NumPy array of float64.
    total_variance : float array
        The trace of the centred kernel, over `n_samples - ddof`.
    n_samples : float array
    ddof : number
    centered : bool
    mean_remainder : (n,) array or None
        These four are as in a `PCAResult`.
    info : Info
    feature_names : tuple or None
        The labels of the training rows, if the kernel was a frame that had some.

    Examples
    --------
    >>> jaxpca.fit_kernel(x @ x.T, 2).scores.shape
    (150, 2)
    """

    scores: Array
    explained_variance: Array
    explained_variance_ratio: Array
    coefficients: Array
    kernel_mean: Array
    total_variance: Array
    n_samples: Array
    info: Info
    ddof: float = static(1)
    centered: bool = static(True)
    feature_names: Names | None = static(default=None)
    mean_remainder: Array | None = None
    _default_names: Names | None = static(default=None, init=False)

    def __post_init__(self) -> None:
        _keep_low_digits(self, self.kernel_mean, self.coefficients)


@record("values", "vectors", "info")
class Eigenpairs(Batched):
    """The answer of `eigenpairs`. For a batch, every array has the batch axes first.

    Attributes
    ----------
    values : (k,) array
        Real, and in the order that `which` asked for.
    vectors : (k, d) array, or a pytree
        Orthonormal rows with `a @ v = λv`. The largest entry of each is real and positive. For a
        function they are a pytree like its `like`, whose arrays have a leading axis of `k`.
    info : Info
        Its `residual` is a bound on the largest `‖a @ v - λv‖` over the largest `|λ|` of `a`.

    Examples
    --------
    >>> jaxpca.eigenpairs(np.eye(4), 2).vectors.shape
    (2, 4)
    """

    values: Array
    vectors: Any
    info: Info


@record()
class Summary(Batched):
    """The answer of `summary`. One model's prints as a table.

    The table has the first 8 components, and the 32 columns that weigh most in them.

    Attributes
    ----------
    standard_deviations : (k,) array
        The standard deviation of the scores along each component.
    shares, cumulative_shares : (k,) array
        Each component's share of the total variance, and the running sum of those.
    loadings : (k, d) array
        The components.
    feature_names : tuple or None
        The names of the model's columns.

    Examples
    --------
    >>> round(float(jaxpca.summary(jaxpca.fit(x, 2)).cumulative_shares[-1]), 3)
    0.978
    """

    standard_deviations: Array
    shares: Array
    cumulative_shares: Array
    loadings: Array
    _own_axes: ClassVar[int] = 1
    feature_names: Names | None = static(default=None)

    def __repr__(self) -> str:
        if is_concrete(self.loadings) and self.loadings.ndim == 2:
            return table_of_components(self.feature_names, *map(np.asarray, jax.tree.leaves(self)))
        return one_line(self, ["standard_deviations", "shares", "cumulative_shares", "loadings"])


@record("objective", "residual")
class History(Batched):
    """The record of an ascent's steps. After a component has stopped, its last value is repeated.

    Attributes
    ----------
    objective : (k, max_steps) array
        The variance along each component after each step.
    residual : (k, max_steps) array
        Half the length of its Riemannian gradient, over the largest variance.

    Examples
    --------
    >>> jaxpca.maximize_variance(x, 2, history=True, max_steps=50).history.objective.shape
    (2, 50)
    """

    objective: Array
    residual: Array
    _own_axes: ClassVar[int] = 2


@record("components", "explained_variance", "info")
class AscentResult(Batched):
    """The answer of `maximize_variance`.

    Attributes
    ----------
    components : (k, d) array
        As from `fit`.
    explained_variance : (k,) array
        The Lagrange multipliers of the constraints `uᵀu = 1`.
    explained_variance_ratio : (k,) array
        The same as a share of the total variance.
    info : Info
        `steps` is that of the component that took most.
    history : History or None
    scale : (d,) array or None
        What the columns were divided by, if they were.

    Examples
    --------
    >>> round(float(jaxpca.maximize_variance(x).explained_variance[0]), 3)
    4.228
    """

    components: Array
    explained_variance: Array
    explained_variance_ratio: Array
    info: Info
    history: History | None
    scale: Array | None = None


@record()
class Verification(Batched):
    """The report of `verify`. `U` holds the directions as rows.

    Printed, it says which conditions failed and for which components, counted from 1. Those words
    are no part of the tree, so a report that has been through `jit` or `vmap` has only its figures.

    Attributes
    ----------
    ok : bool array
        The directions are the leading principal components, in order, to within `tol`. With the
        default `tol`, each is also right beside its own variance, wherever `fit` promises that.
    certified : bool array
        `ok`, and optimality was proved by a Cholesky factorisation, not estimated.
    orthonormality : float array
        The largest entry of `UUᵀ - I`.
    residual : float array
        The largest `‖Cu - λu‖ / λ₁`. For a model, `λ` is the variance that it states.
    decorrelation : float array
        The largest covariance between two scores, over `λ₁`.
    optimality_gap : float array
        What the best k-dimensional subspace would add, as a share of the total variance.
    angle_bound : float array
        A bound in radians on the largest angle to the true subspace; π/2 if nothing can be said.
    component_angles : (k,) array
        The same for each direction and the true component of its rank. It is π/2 at a tie.

    Examples
    --------
    >>> report = jaxpca.verify(jaxpca.fit(x, 2), x)
    >>> bool(report.certified), bool(report.angle_bound < 1e-3)
    (True, True)
    """

    ok: Array
    certified: Array
    orthonormality: Array
    residual: Array
    decorrelation: Array
    optimality_gap: Array
    angle_bound: Array
    component_angles: Array | None = None  # only a report that an earlier release saved has none
    _findings: ClassVar[Findings | None] = None  # `verify` sets it on the report that it returns

    def __repr__(self) -> str:
        names = [field.name for field in dataclasses.fields(self)]
        lines = (f"  {name:<18}{brief(getattr(self, name))}\n" for name in names)
        figures = f"Verification(\n{''.join(lines)})"
        if isinstance(self.ok, jax.core.Tracer) or np.all(self.ok):
            return figures
        if self._findings is None:
            return f"{figures}\nTo learn what failed, call verify outside jit and vmap."
        return "\n".join([figures, *in_words(self._findings)])


@record("count", "mean")
class Moments(Batched):
    """The count, mean and covariance of the rows seen so far. Make one with `init_moments`.

    Attributes
    ----------
    count : float array
        The sum of the weights.
    mean : (d,) array
    feature_names : tuple or None
        As in a `PCAResult`, from the first frame that was added.

    Examples
    --------
    >>> float(jaxpca.update_moments(jaxpca.init_moments(4), x).count)
    150.0
    """

    count: Array
    mean: Array
    # Each error is what rounding has taken from its field: together they hold twice the digits.
    _count_error: Array
    _mean_error: Array
    # The covariance with ddof=0 is conj(_unit[i] * _matrix[i, j] * _unit[j]). The units are
    # negative if the rows had more digits than the moments, so that the leaves alone tell.
    _unit: Array
    _matrix: Array
    _matrix_error: Array
    feature_names: Names | None = static(default=None)
    _default_names: Names | None = static(default=None, init=False)
    # Whether their model needs a `mean_remainder`, which `jit` must know before it sees a value.
    _is_far: bool = static(default=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.pop("_precise_rows", False):  # the pickles of format 3 mark them in this way
            state["_unit"] = -state["_unit"]
            state["_is_far"] = is_far_from_zero(state["mean"], state["_unit"])
        super().__setstate__(state)


@record("count", "mean", "rank")
class Sketch(Moments):
    """Moments that hold only `rank` directions of the covariance. Make one with `init_moments`.

    Attributes
    ----------
    count, mean, feature_names
        As in `Moments`.

    Examples
    --------
    >>> jaxpca.init_moments(3, rank=2)
    Sketch(count=0, mean=[0, 0, 0], rank=2)
    """

    # `_matrix` has only its diagonal. The whole covariance is conj(_rowsᴴ _rows), plus a positive
    # semidefinite matrix whose norm is at most `_lost`.
    _rows: Array
    _lost: Array

    @property
    def rank(self) -> int:
        """The number of directions that it holds."""
        return self._rows.shape[-2]


@record()
class Explanation(Result):
    """The plan of a fit, from `explain`. All fields are static, and may change between releases.

    Attributes
    ----------
    route : str
        "covariance", "gram" for the n×n matrix of wide data, "matrix-free", or "factor" for the
        centred rows or their QR.
    solver : str
        "eigh", "svd", "jacobi", "tridiagonal", "topk" or "ascent".
    implementation : str
        "numpy" for BLAS and LAPACK, or what compiles the first round's kernels: "xla" or "mosaic".
    repair : str
        The fallback: how the smaller variances are found if the solver's first answer lacks them.
    reasons : tuple of str

    Examples
    --------
    >>> jaxpca.explain(x, 2).route
    'covariance'
    """

    route: str = static("")
    solver: str = static("")
    implementation: str = static("")
    repair: str = static("")
    reasons: tuple[str, ...] = static(())

    def __repr__(self) -> str:
        names = "route", "solver", "implementation", "repair"
        lines = [f"{name:<16}{getattr(self, name)}" for name in names]
        return "\n".join(lines + [f"- {reason}" for reason in self.reasons])
