"""Every way through a matrix product, and the factorisations of thin matrices."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import strategies as st

import psd
from psd import _kernels
from psd._kernels.cpu.simd import VECTOR_BYTES
from psd._kernels.products import _SAMPLED_PRODUCT, _SMALL_PRODUCT, mix
from tests.helpers import assert_identical, with_spectrum
from tests.properties.drawing import IN_PLACE, dtypes, eps, for_all, normal, rngs, sizes
from tests.properties.twins import assert_twins, layout_lists, portable

# More columns than a thin factor has, in either precision.
WIDE = VECTOR_BYTES + 1
anything = {"rng": rngs, "dtype": dtypes, "layouts": layout_lists()}


def factors(rng, dtype, rows, inner, columns):
    """Of small whole numbers, so that a product is exact in any order of summing."""
    return [rng.integers(-9, 10, s).astype(dtype) for s in ((rows, inner), (inner, columns))]


def beyond_blas(*sides):
    """The least third side at which a product is ours."""
    return _SMALL_PRODUCT // int(np.prod(sides)) + 1


def product(is_packed, sparse=None):
    return lambda a, b: _kernels.matmul(a, _kernels.factor(b) if is_packed else b, sparse)


@for_all(inner=sizes(5, 520), columns=sizes(WIDE, 520), more=sizes(0, 130), **anything)
def test_dense(rng, dtype, layouts, inner, columns, more):
    rows = max(beyond_blas(inner, columns) + more, inner // 8 + 1)
    assert_twins(
        "dense_product", product(False), factors(rng, dtype, rows, inner, columns), layouts, 0
    )


@pytest.mark.parametrize("order", ["among_nans", "fortran"])
@for_all(inner=sizes(9, 1100), columns=sizes(1, 16), is_packed=st.booleans(), **anything)
def test_thin(order, rng, dtype, layouts, inner, columns, is_packed):
    arrays = factors(rng, dtype, beyond_blas(inner, columns), inner, columns)
    assert_twins("dense_product", product(is_packed), arrays, [order, "among_nans"], 0)


@for_all(rows=sizes(1, 65), columns=sizes(WIDE, 200), more=sizes(600, 1100), **anything)
def test_long_sums(rng, dtype, layouts, rows, columns, more):
    arrays = factors(rng, dtype, rows, beyond_blas(rows, columns) + more, columns)
    assert_twins("dense_product", product(False), arrays, ["fortran", *layouts], 0)


@pytest.mark.parametrize("side", ["left", "right"])
@for_all(
    rng=rngs, dtype=dtypes, layouts=layout_lists(IN_PLACE), is_packed=st.booleans(),
    inner=sizes(9, 520), columns=sizes(100, 260), more=sizes(40, 300),
)  # fmt: skip
def test_sparse(side, rng, dtype, layouts, is_packed, inner, columns, more):
    rows = _SAMPLED_PRODUCT // (inner * columns) + more
    sparse, dense = factors(rng, dtype, rows, inner, columns)
    # A full row and an empty one, among rows of few entries.
    shares = rng.permutation(np.r_[1, 0, np.full(rows - 2, 0.03)])
    sparse *= rng.random(sparse.shape) < shares[:, None]
    arrays = (sparse, dense) if side == "left" else (dense.T, sparse.T)
    assert_twins("sparse_product", product(is_packed, side), arrays, layouts, 0)


@pytest.mark.parametrize("side", ["left", "right"])
@for_all(
    rng=rngs, dtype=dtypes, layouts=layout_lists(IN_PLACE), is_packed=st.booleans(),
    inner=sizes(9, 200), columns=sizes(33, 200), more=sizes(40, 300), low=st.sampled_from([0, -1]),
)  # fmt: skip
def test_two_values(side, rng, dtype, layouts, is_packed, inner, columns, more, low):
    rows = _SAMPLED_PRODUCT // (inner * columns) + more
    states, dense = factors(rng, dtype, rows, inner, columns)
    states[...] = np.where(rng.random(states.shape) < 0.5, 1, low)
    arrays = (states, dense) if side == "left" else (dense.T, states.T)
    assert_twins("binary_product", product(is_packed, side), arrays, layouts, 0)


@for_all(rng=rngs, dtype=dtypes, layouts=layout_lists(), side=sizes(40, 360), more=sizes(-20, 90))
def test_inverse_root(rng, dtype, layouts, side, more):
    x = rng.standard_normal((side + 40 + more, side)).astype(dtype)
    assert_twins("inverse_root_times", psd.polar, [x], layouts, 1e-4)


@for_all(side=sizes(41, 300), more=sizes(0, 300), **anything)
def test_gram(rng, dtype, layouts, side, more):
    tall = factors(rng, dtype, beyond_blas(side, side) + more, side, 1)[:1]
    assert_twins("dense_product", _kernels.gram, tall, layouts, 0)


@for_all(rng=rngs, dtype=dtypes, side=sizes(9, 40), more=sizes(0, 9000))
def test_gram_of_few_columns(rng, dtype, side, more):
    tall = factors(rng, dtype, beyond_blas(side, side) + more, side, 1)[:1]
    assert_twins("row_products", _kernels.gram, tall, ["fortran"], 0)
    assert_twins("dense_product", _kernels.gram, tall, ["among_nans"], 0)


@for_all(rng=rngs, dtype=dtypes, rows=sizes(2, 70), columns=sizes(2, 12), more=sizes(600, 9000))
def test_a_few_long_rows(rng, dtype, rows, columns, more):
    arrays = factors(rng, dtype, rows, beyond_blas(rows, columns) + more, columns)
    assert_twins("row_products", product(False), arrays, ["among_nans", "fortran"], 0)


@for_all(columns=sizes(20, 300), more=sizes(300, 600), **anything)
def test_ritz_values(rng, dtype, layouts, columns, more):
    x, start = (rng.standard_normal(s).astype(dtype) for s in ((columns + more, columns), columns))

    def bounds(matrix, start):
        return np.array([*_kernels.ritz_values(matrix, start, 6, 3)])

    assert_twins("ritz_values", bounds, [x, start], layouts, 1e-3)


@for_all(rows=sizes(1, 130), columns=sizes(1, 130), **anything)
def test_contiguous_and_column_sums(rng, dtype, layouts, rows, columns):
    def both(x):
        return _kernels.contiguous(x), _kernels.column_sums(x)

    assert_twins("contiguous", both, factors(rng, dtype, rows, columns, 1)[:1], layouts, 0)


@for_all(side=sizes(1, 140), **anything)
def test_mix_and_combine(rng, dtype, layouts, side):
    def both(x, y):
        return mix(2.0, x, -0.5, y), _kernels.combine(3.0, 0.25, x, 4.0, y)

    assert_twins("descend", both, factors(rng, dtype, side, side, side), layouts, 0)


@for_all(columns=sizes(1, 50), more=sizes(0, 1000), power=st.integers(-15, 15), **anything)
def test_thin_factorisations(rng, dtype, layouts, columns, more, power):
    values = 10.0**power * np.geomspace(1, 1e-2, columns)
    tall = with_spectrum((columns + more, columns), values, rng).astype(dtype)

    def projection(x):
        basis = _kernels.orthonormalize(x)
        return basis @ basis[:columns, :].T

    def factorised(x):
        left, values, right = _kernels.thin_svd(x)
        return values, left @ right.T

    kernel, tolerance = ("gram_svd", 1e-4) if dtype == np.float32 else ("cholesky_qr", 1e-11)
    with mock.patch.object(_kernels.factorizations, "_LAPACK_ENTRIES", 0):
        assert_twins("cholesky_qr", projection, [tall], layouts, tolerance)
        assert_twins(kernel, factorised, [tall], layouts, tolerance)


@for_all(rows=sizes(9, 300), columns=sizes(9, 130), steps=st.integers(1, 5), **anything)
def test_residual_norm(rng, dtype, layouts, rows, columns, steps):
    x = with_spectrum((rows, columns), 0.8 ** np.arange(9), rng)
    _, values, vh = np.linalg.svd(x, full_matrices=False)
    right = np.c_[vh[:2].T, vh[2:9].sum(axis=0) / 7**0.5]
    arguments = *(a.astype(dtype) for a in (x, right, values[:3])), 2, steps
    assert_twins("residual_norm", _kernels.residual_norm, arguments, layouts, 1e3 * eps(dtype))


@for_all(rows=sizes(1, 70), width=sizes(2, 33), **anything)
def test_low_rank_term(rng, dtype, layouts, rows, width):
    values = np.linspace(2, 1, width, dtype=dtype)
    arguments = *normal(rng, dtype, 2, rows, width), values, np.array(1.5, dtype), width // 2
    assert_twins("descend", _kernels.low_rank_term, arguments, layouts, 20 * eps(dtype))


@for_all(dtype=dtypes, real=sizes(1, 20), noisy=sizes(0, 20), power=st.integers(-25, 25))
def test_noise_is_dropped_at_any_scale(dtype, real, noisy, power):
    values = 10.0**power * np.r_[np.geomspace(1, 200 * eps(dtype), real), [eps(dtype)] * noisy]
    values, matrix = values.astype(dtype), np.ones((40, len(values)), dtype)
    arguments, kept = (values, matrix, matrix), np.arange(len(values)) < real
    for found in _kernels.drop_noise(*arguments), portable(_kernels.drop_noise, arguments):
        assert_identical(found, (values * kept, matrix * kept))
