import numpy as np
import pytest
from scipy.io import savemat

from psd.datasets import load_silhouettes


def write(file, **changes):
    """The object is one pixel, in row 2 and column 5."""
    variables = {}
    for prefix, labels in {"train": [1, 101, 7], "val": [2], "test": [3, 4]}.items():
        pixels = np.ones((len(labels), 784), np.uint8)
        pixels[:, 5 * 28 + 2] = 0
        variables |= {f"{prefix}_data": pixels, f"{prefix}_labels": np.uint8(labels)[:, None]}
    savemat(file, variables | changes, do_compression=True)
    return file


def test_objects_are_ones_and_upright(tmp_path):
    data, expected = load_silhouettes(write(tmp_path / "a.mat")), np.zeros((3, 28, 28, 1), "f4")
    expected[:, 2, 5] = 1
    np.testing.assert_array_equal(data.x_train, expected, strict=True)
    assert data.x_train.flags.c_contiguous
    assert data.y_train.tolist() == [0, 100, 6]


def test_held_out_chooses_the_split(tmp_path):
    (tmp_path / "silhouettes").mkdir()
    write(tmp_path / "silhouettes" / "caltech101_silhouettes_28_split1.mat")
    assert load_silhouettes(tmp_path).y_test.tolist() == [2, 3]
    assert load_silhouettes(tmp_path, held_out="validation").y_test.tolist() == [1]
    with pytest.raises(ValueError, match="held_out must be"):
        load_silhouettes(tmp_path, held_out="train")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"test_data": "text"}, "'test_data' and 'test_labels' must have"),
        ({"train_data": np.ones((3, 256))}, r"not \(3, 256\)"),
        ({"train_data": np.ones((2, 784))}, r"not \(2, 784\) and \(3, 1\)"),
        ({"train_data": np.full((3, 784), 255)}, "other than 0 and 1"),
        ({"test_labels": [[0], [1]]}, "the label 0"),
    ],
)
def test_foreign_contents_are_named(tmp_path, changes, cause):
    with pytest.raises(ValueError, match=rf"a\.mat .*{cause}"):
        load_silhouettes(write(tmp_path / "a.mat", **changes))


@pytest.mark.parametrize("size", [0, 50, 150, -10])
def test_a_cut_file_is_named(tmp_path, size):
    file = write(tmp_path / "a.mat")
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(ValueError, match=r"a\.mat cannot be read as a MATLAB 5 file"):
        load_silhouettes(file)
