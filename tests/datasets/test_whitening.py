import numpy as np
import pytest
from scipy.linalg import fractional_matrix_power

from psd.datasets import fit_zca
from tests.helpers import assert_close, to_xp


@pytest.mark.parametrize("damping", [0, 0.1])
def test_against_scipys_matrix_power_over_several_chunks(xp, rng, dtype, damping):
    x = (rng.standard_normal((9000, 6)) @ (np.tri(6) + np.eye(6)) + 100).astype(dtype)
    train, test = x[:8500].astype(float), x[8500:]
    covariance = np.cov(train.T, bias=True)
    matrix = fractional_matrix_power(covariance + damping * train.var(0).mean() * np.eye(6), -0.5)
    zca = fit_zca(to_xp(xp, x[:8500].reshape(-1, 2, 3, 1)), damping)
    for rows in x, test.reshape(-1, 2, 3, 1):
        white = zca.apply(given := to_xp(xp, rows))
        assert white.dtype == given.dtype
        expected = (rows.reshape(-1, 6) - train.mean(axis=0)) @ matrix
        assert_close(white, expected.reshape(rows.shape), 1000 * np.finfo(dtype).eps)


def test_bytes_with_fewer_rows_than_columns(rng):
    x = rng.integers(256, size=(5, 12), dtype=np.uint8)
    white = fit_zca(x, damping=0).apply(x)
    assert white.dtype == np.float32
    assert_close(np.linalg.eigvalsh(white.T @ white / 5), [0] * 8 + [1] * 4, 1e-4)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ones(3), "rows or images"),
        (np.ones((0, 3)), "rows or images"),
        (np.full((7, 2), 0.1), "no variance"),
        (np.diag([1, np.nan]), "x must be finite"),
        (np.ones((2, 20_000)), "at most 12,288"),
    ],
)
def test_errors_name_the_cause(x, message):
    with pytest.raises(ValueError, match=message):
        fit_zca(x)


def test_channels_first_does_not_pass_for_channels_last(rng):
    with pytest.raises(ValueError, match=r"rows of shape \(2, 2, 3\)"):
        fit_zca(rng.random((20, 2, 2, 3))).apply(np.ones((1, 3, 2, 2)))
