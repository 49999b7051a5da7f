"""Masked arrays, tensors, sequences, and objects that are no data."""

import array
import collections
import pathlib

import jax
import numpy as np
import pytest
from scipy import sparse

import jaxpca
from jaxpca.sklearn import PCA
from tests.reference import assert_promise, f32

X = f32([[1, 10], [2, 30], [3, 20], [4, 60]])
MASKED = np.ma.masked_equal(f32([*X, [5, -999]]), -999)


class Variable:
    """As netCDF4's, which masks its fill value when it is read."""

    shape = MASKED.shape

    def __array__(self, dtype=None, copy=None):
        return MASKED

    def __getitem__(self, rows):
        return MASKED[rows]

    def __len__(self):
        return len(MASKED)


class Tensor:
    """As PyTorch's of bfloat16."""

    dtype = "torch.bfloat16"

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Got unsupported ScalarType BFloat16")

    def float(self):
        return X


class Parameter(Tensor):
    """As PyTorch's that requires a gradient."""

    requires_grad = True

    def float(self):
        return self

    def detach(self):
        return Tensor()


class Untouchable:
    shape = 10**9, 10

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, index):
        raise AssertionError("It was read.")


@pytest.mark.parametrize(
    "data",
    [
        Tensor(),
        Parameter(),
        X.astype(np.longdouble),
        sparse.csr_array(X, dtype=np.longdouble),
        np.ma.masked_invalid(X),
        list(np.ma.masked_invalid(X)),
        collections.deque(X),
        memoryview(X),
        [array.array("f", row) for row in X],
        X.astype(object),
        X.astype(jax.numpy.bfloat16),
        sparse.csr_matrix(X).todense(),
    ],
)
def test_holders_of_numbers(data):
    assert_promise(jaxpca.fit(data), X)


@pytest.mark.parametrize("data", [MASKED, Variable(), [*X, MASKED[4]], [list(r) for r in MASKED]])
def test_a_mask_is_never_lost(data):
    calls = jaxpca.fit, lambda a: jaxpca.fit_batch([a, a]), lambda a: jaxpca.fit_stream([a])
    for call in (*calls, lambda a: jaxpca.transform(jaxpca.fit(X), a)):
        with pytest.raises(ValueError, match="masked array.*fit_missing"):
            call(data)
    with pytest.raises(ValueError, match="masked array|contains NaN"):
        PCA().fit(data)
    model = jaxpca.fit(X, 1)
    filled = jaxpca.impute(model, MASKED.filled(np.nan))
    np.testing.assert_allclose(jaxpca.impute(model, data), filled, rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: jaxpca.init_moments(2), "Moments.*fit_moments"),
        (lambda: jaxpca.fit(X), r"PCAResult.*transform\(model, x\)"),
        (lambda: (row for row in X), "generator.*fit_stream"),
        (lambda: {"a": [1, 2]}, "dict.*data frame"),
        (lambda: "rows.npy", "str.*np.load"),
        (lambda: pathlib.Path("rows.npy"), "Path.*np.load"),
        (lambda: np.zeros(3, "f4,f4"), "structured.*data frame"),
        (Untouchable, "Untouchable.*the array that it holds"),
        (lambda: [Untouchable()], "Untouchable.*the array that it holds"),
        (lambda: [sparse.eye(2)], "sparse.*todense"),
    ],
)
def test_other_objects_are_refused_by_type(make, advice):
    with pytest.raises(TypeError, match=advice):
        jaxpca.fit(make())


def test_a_list_may_hold_traced_rows_and_entries():
    mean = jax.jit(lambda row: jaxpca.fit([row, np.ones(2), [row[0], 3.0]], 1).mean)
    np.testing.assert_allclose(mean(np.float32([4, 5])), [3, 3], rtol=1e-6)


def test_only_entries_that_matter_must_fit_in_float32():
    x = np.random.default_rng(0).normal(size=(20, 3))
    x[3, 1], x[4, 2] = 1e-300, 1e300
    counts = np.arange(20) != 4
    found = jaxpca.covariance(x, weights=counts)
    np.testing.assert_allclose(found, np.cov(x[counts].T), atol=1e-6)
    for beyond in x, 1e-300 * x[counts][:3]:
        with pytest.raises(ValueError, match="too large or too small"):
            jaxpca.covariance(beyond)
