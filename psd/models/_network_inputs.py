"""How a network takes its input: the checks, and units that its first layer cannot make up for."""

import math
from typing import Any

import numpy as np

from .. import _checks, _kernels
from .._backend import Array, asarray_like, is_sparse, take_rows, to_numpy
from .._tree import Leaves
from ._columns import input_columns
from ._image_layers import Conv
from ._layers import Dropout, Shape
from ._normalization import BatchNorm
from ._rows import require_finite_rows
from ._sequential import Sequential

# The entries of params by which a network standardises its images. It needs them if the images are
# so many times larger than the spread of a channel.
INPUT_UNITS, _FAR = ("input_mean", "input_spread"), 5
# To whitening, an axis is faint if its variance is below this share of the largest.
_FAINT = 1e-4
_SAMPLE_ROWS = 256


def checked_rows(x: Any, shape: Shape) -> Array:
    """Finite real rows that can take this shape. Sparse ones are given in SciPy's CSR format."""
    x = x if (sparse := is_sparse(x)) else _checks.numeric("x", x)
    if (row := x.shape[1:]) != shape:
        # Flat rows and images stand for each other, but (C, H, W) must not pass for (H, W, C).
        is_flat = math.prod(row) == math.prod(shape) and 1 in (len(row), len(shape))
        if x.ndim < 2 or not (is_flat or (*row, 1) == shape):
            sizes = ", ".join(map(str, shape))
            raise ValueError(f"x must have shape (rows, {sizes}), not {x.shape}")
    if not sparse:
        require_finite_rows("x", x)
    elif x.ndim != 2 or x.shape[0] == 0:
        raise ValueError(f"a sparse x must be a matrix with rows, not of shape {x.shape}")
    elif (x := x.tocsr()).data.size:
        require_finite_rows("x", _checks.numeric("x", x.data))
    return x


def some_rows(data: tuple[Array, ...]) -> Array:
    """Evenly spaced rows of ``x``, enough to show its scale. Those of weight 0 are left out."""
    x, _, *weights = data
    rows = np.flatnonzero(to_numpy(weights[0])) if weights else np.arange(x.shape[0])
    rows = take_rows(x, asarray_like(rows[:: math.ceil(len(rows) / _SAMPLE_ROWS)], x))
    return rows.toarray() if is_sparse(rows) else rows


def sample_of(data: tuple[Array, ...]) -> np.ndarray:
    """`some_rows`, as a NumPy array of float64."""
    return to_numpy(some_rows(data)).astype(float)


def _entrance(model: Any) -> Any:
    """The layer that takes the input. A block counts as one layer, unless it is a mere sequence."""
    layers = list(model.layers)
    while type(layers[0]) is Sequential or isinstance(layers[0], Dropout):
        layers[:1] = getattr(layers[0], "layers", ())
    return layers[0]


def _is_block(layer: Any) -> bool:
    """Whether the layer holds others, and may pass its input on around them."""
    return isinstance(layer, Sequential) and type(layer) is not Sequential


def adds_to_input(model: Any) -> bool:
    """Whether the output is the input plus a correction, as in denoising or stepping in time."""
    is_regression = model.loss == "squared_error" and model._body.output_shape == model.input_shape
    return is_regression and all(map(_is_block, model.layers))


def input_units(model: Any, data: tuple[Array, ...]) -> Leaves:
    """Each channel's mean and spread, if the first layer's parameters cannot make up for them.

    A dense layer's always can. A convolution's padding is made of zeros, so it can take only images
    that lie near 0, in one unit. A block passes its input on, and frozen filters have no say.
    """
    (x, _, *weights), first = data, _entrance(model)
    must = isinstance(first, BatchNorm) or (_is_block(first) and not adds_to_input(model))
    if isinstance(first, Conv):
        must = first.frozen and first.start != "whitening"
    elif not must:
        return {}
    if len(model.input_shape) == 1:
        _, mean, spread, *_ = input_columns(x, *weights)
        spread = np.where(spread > 0, spread, np.maximum(np.abs(mean), 1))
        return dict(zip(INPUT_UNITS, (mean, spread), strict=True))
    pixels = sample_of(data).reshape(-1, model.input_shape[-1])
    mean, spread = pixels.mean(axis=0), pixels.std(axis=0)
    # The spread of a constant channel is the rounding of its mean.
    spread[np.ptp(pixels, axis=0) == 0] = 0
    largest = np.hypot(mean, spread).max() or 1.0
    if not (must or np.any((spread > 0) & (_FAR * spread < largest))):
        return {}
    return dict(zip(INPUT_UNITS, (mean, np.where(spread > 0, spread, largest)), strict=True))


def whitening(model: Any, data: tuple[Array, ...], units: Leaves) -> Leaves:
    """The first filters, if they are to whiten: the patches' principal axes, largest first."""
    prefix, stage = next(pair for pair in model._body.stages if pair[1].full_names)
    if not (isinstance(conv := stage.layer, Conv) and conv.start == "whitening"):
        return {}
    if stage.input_shape != model.input_shape:
        raise ValueError(f"{conv} must take the network's input, to whiten it")
    mean, spread = units.values() if units else (0.0, 1.0)
    images = (sample_of(data).reshape(-1, *model.input_shape) - mean) / spread
    # About a million pixels are plenty.
    images = images[:: math.ceil(images.size / 2**20)]
    shape = model.param_shapes()[prefix + "weight"]
    center = images.mean(axis=(0, 1, 2)) * conv.bias
    patches = _kernels.im2col(images - center, conv._window(model.input_shape))
    patches = patches.reshape(-1, math.prod(shape[1:]))
    variances, axes = _kernels.eigh(_kernels.matmul(patches.T, patches) / len(patches))
    variances, floor = np.abs(variances[::-1, None]), _FAINT * variances[-1] or 1.0
    filters, faintness = axes.T[::-1] / np.sqrt(variances + floor), floor / (variances + floor)
    # Alone, a faint axis would give a channel of noise or zeros, which `BatchNorm` would blow up.
    mixtures = np.random.default_rng(0).standard_normal(axes.shape) * (1 - faintness.T)
    filters += faintness * mixtures @ filters / math.sqrt(max(np.sum(1 - faintness), 1))
    # An activation passes one sign, so each filter comes with its negative.
    weight = np.resize(np.stack([filters, -filters], axis=1), shape)
    bias = {prefix + "bias": -weight.sum(axis=(1, 2)) @ center} if conv.bias else {}
    return {prefix + "weight": weight, **bias}
