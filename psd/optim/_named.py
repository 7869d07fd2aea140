"""The named optimizers. Each only chooses the parts of `steepest`."""

from dataclasses import replace

from .. import _checks
from ._geometries import ADAM_RMS, Euclidean, NewtonSchulz, Spectral
from ._history import Momentum, Preconditioner
from ._optimizer import Optimizer
from ._partition import ByShape
from ._schedules import LearningRate
from ._steepest import steepest


def _rms(decay: float, damping: float) -> Preconditioner:
    # To `Preconditioner`, None would mean ADAgrad.
    return Preconditioner(_checks.number("decay", decay, below=1), damping)


def sgd(
    learning_rate: LearningRate = 0.1,
    momentum: float = 0.0,
    nesterov: bool = False,
    *,
    weight_decay: float = 0.0,
) -> Optimizer:
    """Gradient descent: plain, with a heavy ball, or with Nesterov's momentum.

    See `steepest` and `Momentum` for the arguments.

    Examples
    --------
    >>> opt = psd.optim.sgd(0.1)
    >>> w = np.array([1.0, 2.0])
    >>> w, state = opt.step(w, 2 * w, opt.init(w))
    >>> w
    array([0.8, 1.6])
    """
    rule = Momentum(momentum, nesterov)
    if rule.nesterov and not rule.decay:
        raise ValueError("nesterov=True needs a momentum above 0")
    return steepest(learning_rate, Euclidean(), momentum=rule, weight_decay=weight_decay)


def adagrad(
    learning_rate: LearningRate = 0.1, damping: float = 1e-3, *, weight_decay: float = 0.0
) -> Optimizer:
    """ADAgrad: follow ``G / (damping + sqrt(V))``, where ``V`` sums the squared gradients.

    See `steepest` and `Preconditioner` for the arguments.
    """
    history = Preconditioner(None, damping)
    return steepest(learning_rate, Euclidean(), preconditioner=history, weight_decay=weight_decay)


def rmsprop(
    learning_rate: LearningRate = 1e-3,
    decay: float = 0.95,
    damping: float = 1e-3,
    *,
    weight_decay: float = 0.0,
) -> Optimizer:
    """RMSprop: follow ``G / (damping + sqrt(V))``, where ``V`` averages the squared gradients.

    See `steepest` and `Preconditioner` for the arguments.
    """
    history = _rms(decay, damping)
    return steepest(learning_rate, Euclidean(), preconditioner=history, weight_decay=weight_decay)


def ssd(
    learning_rate: LearningRate,
    rank: int | None = None,
    *,
    weight_decay: float = 0.0,
    out_axis: int = 0,
) -> Optimizer:
    """Stochastic spectral descent: follow ``sharp(G)`` for matrices and ``flat(g)`` for vectors.

    With a ``rank`` the sharp operator is the approximate one: the paper's SSD-F. See `steepest`
    and `Spectral` for the arguments.

    Examples
    --------
    >>> opt = psd.optim.ssd(0.1)
    >>> w = np.zeros((2, 2))
    >>> opt.step(w, np.diag([3.0, -4.0]), opt.init(w))[0]
    array([[-0.7,  0. ],
           [ 0. ,  0.7]])
    """
    return steepest(learning_rate, Spectral(rank), weight_decay=weight_decay, out_axis=out_axis)


def adaspectral(
    learning_rate: LearningRate = 5e-4,
    damping: float = 1e-3,
    rank: int | None = 30,
    *,
    weight_decay: float = 0.0,
    out_axis: int = 0,
) -> Optimizer:
    """ADAspectral: follow ``sharp(G / P) / P``, with ADAgrad's history in ``P``.

    See `steepest`, `Preconditioner` and `Spectral` for the arguments.
    """
    history = Preconditioner(None, damping)
    return steepest(
        learning_rate,
        Spectral(rank),
        preconditioner=history,
        weight_decay=weight_decay,
        out_axis=out_axis,
    )


def rmsspectral(
    learning_rate: LearningRate = 5e-4,
    decay: float = 0.95,
    damping: float = 1e-3,
    rank: int | None = 30,
    *,
    weight_decay: float = 0.0,
    out_axis: int = 0,
) -> Optimizer:
    """RMSspectral: follow ``sharp(G / P) / P``, with RMSprop's history in ``P``.

    The defaults are the paper's for RBMs. See `steepest`, `Preconditioner` and `Spectral` for the
    arguments.
    """
    history = _rms(decay, damping)
    return steepest(
        learning_rate,
        Spectral(rank),
        preconditioner=history,
        weight_decay=weight_decay,
        out_axis=out_axis,
    )


def adam(
    learning_rate: LearningRate = 1e-3,
    momentum: float = 0.9,
    decay: float = 0.999,
    damping: float = 1e-8,
    *,
    weight_decay: float = 0.0,
) -> Optimizer:
    """Adam (Kingma and Ba 2015), or with ``weight_decay``, AdamW.

    ``momentum``, ``decay`` and ``damping`` are its β₁, β₂ and ε. See `steepest`.
    """
    return steepest(
        learning_rate,
        Euclidean(),
        momentum=Momentum(momentum, average=True),
        preconditioner=replace(_rms(decay, damping), debias=True),
        weight_decay=weight_decay,
    )


def muon(
    learning_rate: LearningRate = 3e-3,
    momentum: float = 0.95,
    steps: int = 5,
    *,
    polynomial: str = "muon",
    weight_decay: float = 0.0,
    out_axis: int = 0,
) -> Optimizer:
    """Muon (Jordan et al. 2024): Nesterov momentum, then `psd.newton_schulz`. Vectors get `adam`.

    The step of an m x n matrix is multiplied by ``0.2 * sqrt(max(m, n))``, so that Adam's step
    sizes carry over. See `steepest` and `NewtonSchulz` for the arguments.
    """
    matrices = steepest(
        learning_rate,
        NewtonSchulz(steps, polynomial),
        momentum=Momentum(momentum, nesterov=True),
        weight_decay=weight_decay,
        out_axis=out_axis,
    )
    return ByShape(matrices, adam(learning_rate, weight_decay=weight_decay))


def adamspectral(
    learning_rate: LearningRate = 3e-3,
    momentum: float = 0.9,
    decay: float = 0.99,
    relative_damping: float = 0.1,
    rank: int | None = 30,
    *,
    weight_decay: float = 0.0,
    out_axis: int = 0,
) -> Optimizer:
    """AdamSpectral: `rmsspectral` with Nesterov momentum. Vectors get `adam`.

    A matrix's step has root mean square ``0.2 * learning_rate``, so that Adam's step sizes carry
    over. See `steepest`, `Preconditioner` and `Spectral` for the arguments.

    Examples
    --------
    >>> opt = psd.optim.adamspectral(1.0)
    >>> w, gradient = np.zeros((2, 3)), np.arange(6.0).reshape(2, 3)
    >>> w, state = opt.step(w, gradient, opt.init(w))
    >>> print(np.sqrt(np.mean(w**2)).round(6))
    0.2
    """
    history = replace(_rms(decay, 0.0), debias=True, relative_damping=relative_damping)
    matrices = steepest(
        learning_rate,
        Spectral(rank),
        momentum=Momentum(momentum, nesterov=True, average=True),
        preconditioner=history,
        rms=ADAM_RMS,
        weight_decay=weight_decay,
        out_axis=out_axis,
    )
    return ByShape(matrices, adam(learning_rate, momentum, decay, weight_decay=weight_decay))
