"""The operators' identities, on matrices that reach each of their methods."""

import numpy as np
import pytest
from hypothesis import strategies as st

import psd
from psd import _kernels
from psd.linalg import randomized_svd, spectral_norm
from tests.helpers import assert_close, assert_identical, relative_error, with_spectrum
from tests.properties.drawing import dtypes, for_all, laid_out, layouts, normal, rngs, sizes
from tests.properties.twins import assert_twins, layout_lists

small_shapes = st.tuples(sizes(1, 40), sizes(1, 40))
# The last two are past the kernels that take a matrix whole.
shapes = small_shapes | st.tuples(sizes(161, 170), sizes(161, 170)) | st.just((9, 5000))
norms = st.sampled_from([np.inf, 1, 1.5, 2, 7])


@st.composite
def matrices(draw, shapes=shapes):
    """Of any rank, with a condition up to 100 within it."""
    shape, condition = draw(shapes), draw(st.sampled_from([100, 5, 1]))
    rank = draw(st.just(min(shape)) | st.integers(1, min(shape)))
    x = with_spectrum(shape, np.geomspace(1, 1 / condition, rank), draw(rngs))
    return (x.T if draw(st.booleans()) else x).astype(draw(dtypes))


def tolerance(x):
    return 1e-4 if x.dtype == np.float32 else 1e-9


def singular_values(x):
    return np.linalg.svdvals(x.astype(float))


# With the power of a factor of `x` that passes through.
OPERATORS = {
    "sharp": (psd.sharp, 1),
    "sharp_3": (lambda x: psd.sharp(x, p=3), 1),
    "flat": (psd.flat, 1),
    "polar": (psd.polar, 0),
    "newton_schulz": (psd.newton_schulz, 0),
    "approx_sharp": (lambda x: psd.approx_sharp(x, rank=3), 1),
    "randomized_values": (lambda x: randomized_svd(x, 3)[1], 1),
    "spectral_norm": (spectral_norm, 1),
}
every_operator = pytest.mark.parametrize("name", OPERATORS)


@for_all(x=matrices(), p=norms)
def test_sharp_meets_the_duality_conditions(x, p):
    # These two determine the maximiser of <x, d> - ‖d‖² / 2.
    values, direction = singular_values(x), psd.sharp(x, p)
    q = np.inf if p == 1 else 1 + 1 / (p - 1)
    dual = np.linalg.norm(values * (values > 1e-4), q)
    assert np.linalg.norm(singular_values(direction), p) == pytest.approx(dual, tolerance(x))
    assert np.vdot(x.astype(float), direction) == pytest.approx(dual**2, tolerance(x))


@for_all(rng=rngs, dtype=dtypes, size=sizes(1, 5000), p=norms)
def test_flat_is_sharp_on_a_diagonal(rng, dtype, size, p):
    x = normal(rng, dtype, size)
    dual = np.linalg.norm(x.astype(float), np.inf if p == 1 else 1 + 1 / (p - 1))
    assert np.vdot(x.astype(float), psd.flat(x, p)) == pytest.approx(dual**2, tolerance(x))
    assert_close(np.diag(psd.flat(x[:20], p)), psd.sharp(np.diag(x[:20]), p), tolerance(x))


@for_all(x=matrices())
def test_polar_is_the_partial_isometry_of_the_polar_decomposition(x):
    factor = psd.polar(x)
    assert_close(singular_values(factor), singular_values(x) > 1e-4, tolerance(x))
    tall, tall_factor = (a.T if len(a) < a.shape[1] else a for a in (x, factor))
    root = tall_factor.T @ tall
    assert_close(root, root.T, tolerance(x))
    assert np.linalg.eigvalsh(root).min() > -tolerance(x)
    assert_close(tall_factor @ root, tall, tolerance(x))


@pytest.mark.parametrize("operator", [psd.sharp, psd.polar, psd.newton_schulz])
@for_all(x=matrices(), rng=rngs)
def test_reflections_and_the_transpose_pass_through(operator, x, rng):
    u, v = (w / np.linalg.norm(w) for w in map(rng.standard_normal, x.shape))

    def reflected(matrix):
        matrix = matrix - 2 * np.outer(u, u @ matrix)
        return (matrix - 2 * np.outer(matrix @ v, v)).T.astype(x.dtype)

    # Newton-Schulz multiplies rounding noise by about a thousand.
    allowed = tolerance(x) * (30 if operator is psd.newton_schulz else 1)
    assert relative_error(operator(reflected(x)), reflected(operator(x))) < allowed


@every_operator
@for_all(x=matrices(), reach=st.floats(-1, 1), layout=layouts)
def test_scale_and_layout_pass_through(name, x, reach, layout):
    (operator, degree), power = OPERATORS[name], round(reach * (np.finfo(x.dtype).maxexp - 28))
    # Distinct singular values, since a truncation may break a tie either way.
    x = x * np.linspace(1, 2, x.shape[1], dtype=x.dtype)
    scaled = np.ldexp(x, power)
    given = laid_out(scaled.copy(), layout)
    found = operator(given)
    assert found.dtype == x.dtype
    assert relative_error(np.ldexp(found, -degree * power), operator(x)) < 30 * tolerance(x)
    assert np.array_equal(given, scaled)
    assert not np.shares_memory(found, given)


@every_operator
@for_all(rng=rngs, dtype=dtypes, shape=small_shapes)
def test_a_broadcast_array_is_its_copy(name, rng, dtype, shape):
    for repeated in shape, shape[1:], ():
        x = np.broadcast_to(normal(rng, dtype, *repeated), (2, *shape))
        assert_identical(OPERATORS[name][0](x), OPERATORS[name][0](x.copy()))


@for_all(x=matrices(), rank=sizes(1, 40))
def test_approx_sharp_descends_and_is_exact_within_its_rank(x, rank):
    values, direction = singular_values(x), psd.approx_sharp(x, rank)
    if np.count_nonzero(values > 1e-4) <= rank:
        assert relative_error(direction, psd.sharp(x)) < tolerance(x)
    decrease = np.vdot(x.astype(float), direction) / singular_values(direction)[0]
    assert 0.85 * values[:rank].sum() < decrease < (1 + tolerance(x)) * values.sum()


@for_all(x=matrices(), rank=sizes(1, 40), seed=st.integers(0, 99))
def test_randomized_svd_is_orthonormal_and_never_overstates(x, rank, seed):
    (left, values, right), exact = randomized_svd(x, rank, seed), singular_values(x)
    for vectors in left, right.T:
        assert_close(vectors.T @ vectors, np.eye(min(rank, *x.shape)), tolerance(x))
    assert relative_error(left.T @ x, values[:, None] * right) < tolerance(x)
    assert (values <= exact[: len(values)] + tolerance(x)).all()
    assert spectral_norm(x, seed) == pytest.approx(exact[0], tolerance(x))


@pytest.mark.parametrize(
    ("kernel", "name"),
    [("truncated_sharp", "sharp"), ("truncated_sharp", "polar"),
     ("truncated_sharp", "approx_sharp"), ("spectral_norm", "spectral_norm"),
     ("newton_schulz", "newton_schulz")],
)  # fmt: skip
@for_all(x=matrices(small_shapes), rng=rngs, count=sizes(1, 14), layouts=layout_lists())
def test_whole_stacks_against_the_general_methods(kernel, name, x, rng, count, layouts):
    x = x * np.linspace(1, 2, x.shape[1], dtype=x.dtype)
    # More matrices than tasks, so that each finds what the last left in its scratch space.
    stack = np.stack([rng.choice([1, -3, 0]) * rng.permutation(x) for _ in range(count)])
    stack, operator = stack.astype(x.dtype), OPERATORS[name][0]
    assert _kernels.has_small_kernel(stack)
    assert_twins(kernel, operator, [stack], layouts, 30 * tolerance(x))
