import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from psd import datasets


def check_form(data, image, rows, classes):
    for x, y, count in zip(data[::2], data[1::2], rows, strict=True):
        assert (x.shape, x.dtype, x.flags.c_contiguous) == ((count, *image), np.float32, True)
        assert (x.min(), x.max()) == (0, 1)
        assert (y.shape, y.dtype) == ((count,), np.int64)
        assert np.unique(y).tolist() == list(range(classes))


def test_mnist(data_dir):
    data = datasets.load_mnist(data_dir)
    check_form(data, (28, 28, 1), (60_000, 10_000), 10)
    assert data.y_train[:5].tolist() == [5, 0, 4, 1, 9]
    assert data.x_train.mean() == pytest.approx(0.1307, abs=1e-4)
    one = data.x_test[data.y_test == 1].mean(axis=0)
    assert one[:, 14].sum() > 2 * one[14, :].sum()


def test_cifar10_is_read_into_one_float_copy(data_dir):
    tracemalloc.start()
    try:
        data, peak = datasets.load_cifar10(data_dir), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.3 * sum(array.nbytes for array in data)
    check_form(data, (32, 32, 3), (50_000, 10_000), 10)
    assert data.y_train[:5].tolist() == [6, 9, 9, 4, 1]
    means = data.x_train.mean(axis=0).mean(axis=(0, 1))
    np.testing.assert_allclose(means, [0.4914, 0.4822, 0.4465], atol=1e-4)


@pytest.mark.parametrize(("held_out", "rows"), [("test", 2307), ("validation", 2264)])
def test_silhouettes(data_dir, held_out, rows):
    data = datasets.load_silhouettes(data_dir, held_out=held_out)
    check_form(data, (28, 28, 1), (4100, rows), 101)
    mean = data.x_train.mean(axis=0)
    assert mean[0, 0] < 0.2 < 0.8 < mean[14, 14]
    aeroplane = data.x_train[data.y_train == 0].mean(axis=0)
    assert aeroplane[14, :].sum() > 1.5 * aeroplane[:, 14].sum()
    assert aeroplane[:9, :9].sum() > 2 * aeroplane[:9, -9:].sum()  # the tail fin


def test_digits_have_a_fixed_balanced_split():
    data = datasets.load_digits()
    check_form(data, (8, 8, 1), (1442, 355), 10)
    assert np.bincount(data.y_test).tolist() == [35, 36, 35, 36, 36, 36, 36, 35, 34, 36]
    assert not {x.tobytes() for x in data.x_train} & {x.tobytes() for x in data.x_test}
    np.testing.assert_array_equal(data.x_test, datasets.load_digits().x_test)


def test_the_digits_are_those_that_scikit_learn_reads():
    theirs = pytest.importorskip("sklearn.datasets").load_digits()
    x, y, *_ = datasets.load_digits()
    # None of the first 30 is held out.
    np.testing.assert_array_equal(16 * x[:30, ..., 0], theirs.images[:30])
    np.testing.assert_array_equal(y[:30], theirs.target[:30])


def test_digits_say_how_to_get_scikit_learn(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(ModuleNotFoundError, match=r"needs scikit-learn.*install .scikit-learn>="):
        datasets.load_digits()


def test_slow_imports_wait_until_they_are_needed(pytestconfig):
    slow = {"sklearn", "scipy.io", "matplotlib", "pandas", "pooch"}
    code = f"import sys, psd._cli; print({slow} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=pytestconfig.rootpath)
    assert output.strip() == b"set()"
