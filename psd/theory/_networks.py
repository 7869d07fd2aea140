"""Section D: the bound on a softmax classifier, and the step sizes that follow for each layer."""

import math
from collections.abc import Callable, Iterator
from types import NoneType
from typing import Any

from .. import _checks
from .._backend import Array, cast, is_sparse, namespace, require_same_place
from .._tree import Leaves
from ..models import Dense, Dropout, Layer, Logistic, Network, ReLU, Tanh
from ..models._losses import LOSSES
from ..models._network_inputs import checked_rows
from ..models._rows import as_input, row_slices
from ._arguments import alike, positive
from ._norms import inner

Block = tuple[Dense, Layer | None]  # with its activation
# From an activation's outputs: its largest slope anywhere, and its first two derivatives there.
_DERIVATIVES: dict[type, Callable[[Array], tuple[float, Array, Array]]] = {
    ReLU: lambda y: (1.0, namespace(y).sign(y), 0 * y),
    Logistic: lambda y: (0.25, y * (1 - y), y * (1 - y) * (1 - 2 * y)),
    Tanh: lambda y: (1.0, 1 - y * y, -2 * y * (1 - y * y)),
    NoneType: lambda y: (1.0, namespace(y).ones_like(y[:1, :]), 0 * y),
}


def softmax_bound(logits: Any, new_logits: Any, linear_change: Any, y: Any) -> float:
    """An upper bound on the mean cross-entropy after a step in a classifier's parameters.

    With ``Δ = new_logits - logits``, it is the loss, plus its first-order change, plus the mean
    over the rows of ``max(Δ²) / 2 + 2 max|Δ - linear_change|``. It holds for any step.

    Parameters
    ----------
    logits, new_logits : arrays of shape (rows, classes)
        Before and after the step.
    linear_change : array of shape (rows, classes)
        The derivative of the logits along the step. For a linear model it is ``Δ``.
    y : array of shape (rows,)
        Class numbers.

    Examples
    --------
    >>> round(psd.theory.softmax_bound([[0, 0]], [[0.5, -0.5]], [[0.5, -0.5]], [0]), 4)
    0.3181
    """
    logits, new, linear = alike(logits=logits, new_logits=new_logits, linear_change=linear_change)
    y, xp, loss = _checks.numeric("y", y), namespace(logits), LOSSES["cross_entropy"]
    require_same_place({"logits": logits, "y": y})
    if logits.ndim != 2 or y.shape[:1] != logits.shape[:1]:
        raise ValueError(
            f"logits and y must have shapes (rows, classes) and (rows,), "
            f"not {logits.shape} and {y.shape}"
        )
    loss.check(y, logits.shape[1])
    (losses, gradient), change = loss.terms_and_gradient(logits, y), new - logits
    excess = xp.max(change**2, axis=1) / 2 + 2 * xp.max(xp.abs(change - linear), axis=1)
    return (float(xp.sum(losses[:, 0] + excess)) + inner(gradient, linear)) / logits.shape[0]


def _blocks(net: Network) -> list[Block]:
    """The layers in pairs, if the estimates cover this network."""
    if not isinstance(net, Network):
        raise TypeError(f"net must be a network from psd.models, not {net!r}")
    if net.loss != "cross_entropy":
        raise ValueError(f'the estimates need net to have loss="cross_entropy", not {net.loss!r}')
    if callable(net.penalty):
        raise ValueError("the estimates need net's penalty to be a number, not a function")
    blocks: list[Block] = []
    for layer in net.layers:
        if type(layer) is Dense:
            blocks.append((layer, None))
        elif type(layer) in _DERIVATIVES and blocks and blocks[-1][1] is None:
            blocks[-1] = blocks[-1][0], layer
        elif not isinstance(layer, Dropout):
            raise ValueError(
                f"the estimates cover dense layers, each with at most one activation, "
                f"but net has {layer!r}"
            )
    return blocks


def _row_sizes(jacobian: Array) -> tuple[Array, Array, Array]:
    """The largest over the logits of a gradient's 1-norm, squared 2-norm and max norm."""
    xp = namespace(jacobian)
    sizes = xp.abs(jacobian)
    sums, squares = (xp.max(xp.sum(terms, axis=2), axis=1) for terms in (sizes, sizes**2))
    return sums, squares, xp.max(sizes, axis=(1, 2))


def _row_estimates(blocks: list[Block], params: Leaves, x: Array) -> Iterator[tuple[str, Array]]:
    """Each parameter's smoothness for each row, from the last layer to the first."""
    xp, values = namespace(x), [x]
    for i, (dense, activation) in enumerate(blocks):
        x, _ = dense.forward({name: params[f"{i}.{name}"] for name in ("weight", "bias")}, x, None)
        values.append(x := activation.forward({}, x, None)[0] if activation else x)
    # The gradient of every logit for the block's output, as (rows or 1, classes, units). For the
    # last block it is the identity, which is never formed: there may be very many classes.
    jacobian = None
    for i, (_, activation) in reversed(list(enumerate(blocks))):
        inputs, outputs = values[i : i + 2]
        slope, slopes, bends = _DERIVATIVES[type(activation)](outputs)
        bend, weight = xp.max(xp.abs(bends), axis=1), params[f"{i}.weight"]
        sums, squares, largest = (1.0, 1.0, 1.0) if jacobian is None else _row_sizes(jacobian)
        yield f"{i}.weight", xp.sum(inputs**2, axis=1) * (squares * slope**2 + 2 * largest * bend)
        # A bias moves in the max norm, whose dual is the sum of magnitudes.
        yield f"{i}.bias", (sums * slope) ** 2 + 2 * sums * bend
        if i > 0 and jacobian is None:
            jacobian = slopes[:, :, None] * weight
        elif i > 0:
            jacobian = xp.tensordot(jacobian * slopes[:, None, :], weight, axes=1)


def layer_smoothness(net: Network, params: Leaves, x: Any) -> dict[str, float]:
    """Estimate each parameter's smoothness: spectral for weights, in the max norm for biases.

    For a layer with input ``α`` and activation ``η``, and with ``∇h`` the gradient of a logit for
    the layer's output, the weights get the mean over the rows of::

        ‖α‖₂² (max ‖∇h‖₂² (max η′)² + 2 max ‖∇h‖∞ ‖η″‖∞)

    For a linear last layer this is a true bound. For the others it is local: it leaves out the
    curvature of later layers, the kink of a ReLU, and dropout.

    Parameters
    ----------
    net : Network
        Dense layers and activations, with the cross-entropy loss.
    params : dict of arrays
    x : array of shape (rows, ...), or a SciPy sparse matrix

    Examples
    --------
    >>> net = psd.models.MLP([2, 3])
    >>> psd.theory.layer_smoothness(net, net.init(), [[3, 4]])
    {'0.weight': 25.0, '0.bias': 1.0}
    """
    return _smoothness(net, params, x, None)


def _smoothness(net: Network, params: Leaves, x: Any, weights: Array | None) -> dict[str, float]:
    """`layer_smoothness` of the mean over the rows of their losses times their weights."""
    blocks = _blocks(net)
    params, x = net.check_params(params), checked_rows(x, net.input_shape)
    xp, columns, totals = namespace(x), math.prod(net.input_shape), dict.fromkeys(params, 0.0)
    widths = [dense.units for dense, _ in blocks]
    for rows in row_slices(x.shape[0], max(widths[-1] * max(widths[:-1], default=1), columns)):
        chunk = x[rows, ...].toarray() if is_sparse(x) else x[rows, ...]
        chunk = as_input("x", chunk, params["0.weight"], (columns,))
        weight = 1.0 if weights is None else weights[rows]
        for name, estimates in _row_estimates(blocks, params, chunk):
            totals[name] += float(xp.sum(weight * cast(estimates, xp.float64))) / x.shape[0]
    penalty = _checks.number("penalty", net.penalty)
    # A matrix's squared Frobenius norm is at most its rank times its squared spectral norm.
    ranks = {name: min(param.shape) if param.ndim > 1 else 0 for name, param in params.items()}
    return {name: total + penalty * ranks[name] for name, total in totals.items()}


def ssd_step_sizes(net: Network, params: Leaves, x: Any, scale: float = 1.0) -> dict[str, float]:
    """SSD's step size for each parameter: ``scale`` over its `layer_smoothness`.

    A parameter with an estimate of 0 has no gradient either, and gets 0.

    Parameters
    ----------
    net, params, x
        As for `layer_smoothness`.
    scale : float
        A factor for all the step sizes.

    Examples
    --------
    >>> net = psd.models.MLP([2, 3])
    >>> psd.theory.ssd_step_sizes(net, net.init(), [[3, 4]])
    {'0.weight': 0.04, '0.bias': 1.0}
    """
    return _step_sizes(positive("scale", scale), layer_smoothness(net, params, x))


def _step_sizes(scale: float, estimates: dict[str, float]) -> dict[str, float]:
    return {name: scale / value if value else 0.0 for name, value in estimates.items()}


def ssd_extras(
    net: Network, scale: float = 1.0
) -> Callable[[Leaves, tuple[Array, ...]], dict[str, Any]]:
    """A function for `psd.fit`'s ``extras=``, which sets `ssd_step_sizes` from every batch.

    With sample weights, each row counts in the estimates as it does in the loss.

    Parameters
    ----------
    net : Network
        Dense layers and activations, with the cross-entropy loss.
    scale : float
        A factor for all the step sizes.

    Examples
    --------
    >>> x, y = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0, 1, 1, 0])
    >>> net = psd.models.MLP([2, 16, 2])
    >>> extras = psd.theory.ssd_extras(net)
    >>> run = psd.fit(net, x, y, optimizer=psd.optim.ssd(0), extras=extras, steps=100)
    >>> net.predict(run.params, x)
    array([0, 1, 1, 0])
    """
    _blocks(net)
    scale = positive("scale", scale)

    def extras(params: Leaves, batch: tuple[Array, ...]) -> dict[str, Any]:
        estimates = _smoothness(net, params, batch[0], batch[2] if len(batch) == 3 else None)
        return {"learning_rate": _step_sizes(scale, estimates)}

    return extras
