"""The named optimizers. Each only chooses the parts of `steepest`."""

from dataclasses import replace

from .. import _checks
from ._geometries import ADAM_RMS, Euclidean, NewtonSchulz, Spectral
from ._history import Momentum, Preconditioner
from ._kronecker import Kronecker
from ._optimizer import Optimizer
from ._partition import ByShape
from ._schedules import LearningRate
from ._stacks import stacked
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

    For a parameter ``W`` with gradient ``G``::

        M ← momentum * M + G
        W ← W - learning_rate * M                       without nesterov
        W ← W - learning_rate * (momentum * M + G)      with it

    Parameters
    ----------
    learning_rate : float, schedule, or dict of those by parameter name
        A schedule is a function of the step count, from 0.
    momentum : float in [0, 1)
        The decay of ``M``.
    nesterov : bool
        As in ``torch.optim``, the parameters are then the look-ahead point.
    weight_decay : float
        ``W`` is first multiplied by ``1 - learning_rate * weight_decay``.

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
    """ADAgrad: divide each entry by the root of its summed squares.

    For a parameter ``W`` with gradient ``G``::

        V ← V + G * G
        W ← W - learning_rate * G / (damping + sqrt(V))

    Parameters
    ----------
    learning_rate : float, schedule, or dict of those by parameter name
        A schedule is a function of the step count, from 0.
    damping : float
        Keeps the divisor away from 0. It has the units of the gradient.
    weight_decay : float
        ``W`` is first multiplied by ``1 - learning_rate * weight_decay``.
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
    """RMSprop: divide each entry by its running root mean square.

    For a parameter ``W`` with gradient ``G``::

        V ← decay * V + (1 - decay) * G * G
        W ← W - learning_rate * G / (damping + sqrt(V))

    Parameters
    ----------
    learning_rate : float, schedule, or dict of those by parameter name
        A schedule is a function of the step count, from 0.
    decay : float in [0, 1)
        Of the average of the squared gradients.
    damping : float
        Keeps the divisor away from 0. It has the units of the gradient.
    weight_decay : float
        ``W`` is first multiplied by ``1 - learning_rate * weight_decay``.
    """
    history = _rms(decay, damping)
    return steepest(learning_rate, Euclidean(), preconditioner=history, weight_decay=weight_decay)


def ssd(
    learning_rate: LearningRate,
    rank: int | None = None,
    *,
    weight_decay: float = 0.0,
    out_axis: int = 0,
    stack_axes: int = 0,
) -> Optimizer:
    """Stochastic spectral descent: steepest descent in the spectral norm.

    For a matrix ``W`` with gradient ``G = U diag(s) V.T``, and a vector ``b`` with gradient ``g``::

        W ← W - learning_rate * sharp(G)      sharp(G) = sum(s) * U V.T
        b ← b - learning_rate * flat(g)       flat(g) = sum(abs(g)) * sign(g)

    With a ``rank`` it is the paper's SSD-F.

    Parameters
    ----------
    learning_rate : float, schedule, or dict of those by parameter name
        A schedule is a function of the step count, from 0.
    rank : int or None
        That of `psd.approx_sharp`. With None, the operator is the exact `psd.sharp`.
    weight_decay : float
        ``W`` is first multiplied by ``1 - learning_rate * weight_decay``.
    out_axis, stack_axes : int
        The axis of the outputs, and how many leading axes count separate matrices; see `steepest`.

    Examples
    --------
    >>> opt = psd.optim.ssd(0.1)
    >>> w = np.zeros((2, 2))
    >>> opt.step(w, np.diag([3.0, -4.0]), opt.init(w))[0]
    array([[-0.7,  0. ],
           [ 0. ,  0.7]])
    """
    rule = steepest(learning_rate, Spectral(rank), weight_decay=weight_decay, out_axis=out_axis)
    return stacked(rule, stack_axes)


def adaspectral(
    learning_rate: LearningRate = 5e-4,
    damping: float = 1e-3,
    rank: int | None = 30,
    *,
    weight_decay: float = 0.0,
    out_axis: int = 0,
    stack_axes: int = 0,
) -> Optimizer:
    """ADAspectral: spectral descent with ADAgrad's preconditioner.

    For a matrix ``W`` with gradient ``G``, and for vectors with `psd.flat` in place of ``sharp``::

        V ← V + G * G
        P = sqrt(damping + sqrt(V))
        W ← W - learning_rate * sharp(G / P) / P

    Parameters
    ----------
    learning_rate : float, schedule, or dict of those by parameter name
        A schedule is a function of the step count, from 0.
    damping : float
        Keeps the divisor away from 0. It has the units of the gradient.
    rank : int or None
        That of `psd.approx_sharp`. With None, the operator is the exact `psd.sharp`.
    weight_decay : float
        ``W`` is first multiplied by ``1 - learning_rate * weight_decay``.
    out_axis, stack_axes : int
        The axis of the outputs, and how many leading axes count separate matrices; see `steepest`.
    """
    history = Preconditioner(None, damping)
    return steepest(
        learning_rate,
        Spectral(rank),
        preconditioner=history,
        weight_decay=weight_decay,
        out_axis=out_axis,
        stack_axes=stack_axes,
    )


def rmsspectral(
    learning_rate: LearningRate = 5e-4,
    decay: float = 0.95,
    damping: float = 1e-3,
    rank: int | None = 30,
    *,
    weight_decay: float = 0.0,
    out_axis: int = 0,
    stack_axes: int = 0,
) -> Optimizer:
    """RMSspectral: spectral descent with RMSprop's preconditioner.

    For a matrix ``W`` with gradient ``G``, and for vectors with `psd.flat` in place of ``sharp``::

        V ← decay * V + (1 - decay) * G * G
        P = sqrt(damping + sqrt(V))
        W ← W - learning_rate * sharp(G / P) / P

    The defaults are the paper's for RBMs.

    Parameters
    ----------
    learning_rate : float, schedule, or dict of those by parameter name
        A schedule is a function of the step count, from 0.
    decay : float in [0, 1)
        Of the average of the squared gradients.
    damping : float
        Keeps the divisor away from 0. It has the units of the gradient.
    rank : int or None
        That of `psd.approx_sharp`. With None, the operator is the exact `psd.sharp`.
    weight_decay : float
        ``W`` is first multiplied by ``1 - learning_rate * weight_decay``.
    out_axis, stack_axes : int
        The axis of the outputs, and how many leading axes count separate matrices; see `steepest`.
    """
    history = _rms(decay, damping)
    return steepest(
        learning_rate,
        Spectral(rank),
        preconditioner=history,
        weight_decay=weight_decay,
        out_axis=out_axis,
        stack_axes=stack_axes,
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

    For a parameter ``W`` with gradient ``G``, at step ``t = 1, 2, ...``::

        M ← momentum * M + (1 - momentum) * G
        V ← decay * V + (1 - decay) * G * G
        W ← W - learning_rate * (M / (1 - momentum**t)) / (damping + sqrt(V / (1 - decay**t)))

    Parameters
    ----------
    learning_rate : float, schedule, or dict of those by parameter name
        A schedule is a function of the step count, from 0.
    momentum, decay : float in [0, 1)
        Adam's β₁ and β₂.
    damping : float
        Adam's ε.
    weight_decay : float
        ``W`` is first multiplied by ``1 - learning_rate * weight_decay``.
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
    stack_axes: int = 0,
) -> Optimizer:
    """Muon (Jordan et al. 2024): Nesterov momentum, orthogonalised. Vectors get `adam`.

    For an m x n matrix ``W`` with gradient ``G``::

        M ← momentum * M + G
        W ← W - learning_rate * 0.2 * sqrt(max(m, n)) * newton_schulz(momentum * M + G)

    The factor lets Adam's step sizes carry over. When the gradient vanishes, the step fades as
    `steepest` describes.

    Parameters
    ----------
    learning_rate : float, schedule, or dict of those by parameter name
        A schedule is a function of the step count, from 0.
    momentum : float in [0, 1)
        The decay of ``M``.
    steps : int
    polynomial : {"muon", "minimax"}
        As for `psd.newton_schulz`.
    weight_decay : float
        ``W`` is first multiplied by ``1 - learning_rate * weight_decay``.
    out_axis, stack_axes : int
        The axis of the outputs, and how many leading axes count separate matrices; see `steepest`.
    """
    matrices = steepest(
        learning_rate,
        NewtonSchulz(steps, polynomial),
        momentum=Momentum(momentum, nesterov=True),
        weight_decay=weight_decay,
        out_axis=out_axis,
    )
    return stacked(ByShape(matrices, adam(learning_rate, weight_decay=weight_decay)), stack_axes)


def adamspectral(
    learning_rate: LearningRate = 3e-3,
    momentum: float = 0.9,
    decay: float = 0.99,
    relative_damping: float = 0.1,
    rank: int | None = 30,
    *,
    weight_decay: float = 0.0,
    out_axis: int = 0,
    stack_axes: int = 0,
) -> Optimizer:
    """AdamSpectral: `rmsspectral` with Nesterov momentum. Vectors get `adam`.

    For a matrix ``W`` with gradient ``G``, at step ``t = 1, 2, ...``::

        M ← momentum * M + G
        V ← decay * V + (1 - decay) * G * G
        peak ← max(sqrt(decay) * peak, max(abs(G)))
        R = (V / (1 - decay**t)) ** (1 / 4)
        P = R + relative_damping * (mean(R) + 2 * sqrt(peak) * mean(G == 0) ** 10)
        D = sharp((momentum * M + G) / P) / P
        W ← W - learning_rate * 0.2 * D / sqrt(mean(D * D))

    The factor 0.2 lets Adam's step sizes carry over. The term in ``peak`` keeps rows that seldom
    have a gradient, as in an embedding table, from taking the whole step. A matrix's steps are the
    same for gradients of any scale. When the gradient vanishes, they fade as `steepest` describes.

    Parameters
    ----------
    learning_rate : float, schedule, or dict of those by parameter name
        A schedule is a function of the step count, from 0.
    momentum : float in [0, 1)
        The decay of ``M``.
    decay : float in [0, 1)
        Of the average of the squared gradients.
    relative_damping : float
        Keeps ``P`` away from 0 in entries whose gradients are rare.
    rank : int or None
        That of `psd.approx_sharp`. With None, the operator is the exact `psd.sharp`.
    weight_decay : float
        ``W`` is first multiplied by ``1 - learning_rate * weight_decay``.
    out_axis, stack_axes : int
        The axis of the outputs, and how many leading axes count separate matrices; see `steepest`.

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
    vectors = adam(learning_rate, momentum, decay, weight_decay=weight_decay)
    return stacked(ByShape(matrices, vectors), stack_axes)


def kronspectral(
    learning_rate: LearningRate = 3e-3,
    momentum: float = 0.9,
    decay: float = 0.9,
    rank: int | None = 6,
    *,
    factor_rank: int = 64,
    max_side: int = 4096,
    weight_decay: float = 0.0,
    out_axis: int = 0,
    stack_axes: int = 0,
) -> Optimizer:
    """KronSpectral: `adamspectral` with a `Kronecker` preconditioner. Vectors get `adam`.

    For a matrix ``W`` with gradient ``G``, where ``P`` holds the sizes of the gradient's rows or
    columns, and ``L`` and ``R`` their covariances, as `Kronecker` describes::

        G ← G / sqrt(sum(G * G))
        M ← momentum * M + G
        D = sharp(L^(-1/2) ((momentum * M + G) / P) R^(-1/2)) / P
        W ← W - learning_rate * 0.2 * D / sqrt(mean(D * D))

    The factors level most of the singular values, and the approximate sharp cuts down the few that
    they miss. The factor 0.2 lets Adam's step sizes carry over. A matrix's steps are the same for
    gradients of any scale. When the gradient vanishes, they fade as `steepest` describes.

    Parameters
    ----------
    learning_rate : float, schedule, or dict of those by parameter name
        A schedule is a function of the step count, from 0.
    momentum : float in [0, 1)
        The decay of ``M``.
    decay : float in [0, 1)
        Of the averages behind ``P``, ``L`` and ``R``.
    rank : int or None
        That of `psd.approx_sharp`. None is the exact `psd.sharp`, and 0 leaves the sharp out.
    factor_rank : int
        The most eigenvectors that are kept for a side with no full factor.
    max_side : int
        Only the shorter side of a matrix gets a full factor, and only up to this length.
    weight_decay : float
        ``W`` is first multiplied by ``1 - learning_rate * weight_decay``.
    out_axis, stack_axes : int
        The axis of the outputs, and how many leading axes count separate matrices; see `steepest`.

    Examples
    --------
    >>> opt = psd.optim.kronspectral(1.0)
    >>> w, gradient = np.zeros((2, 3)), np.arange(6.0).reshape(2, 3)
    >>> w, state = opt.step(w, gradient, opt.init(w))
    >>> print(np.sqrt(np.mean(w**2)).round(6))
    0.2
    """
    matrices = steepest(
        learning_rate,
        Euclidean() if rank == 0 else Spectral(rank, cutoff=1e-3),
        momentum=Momentum(momentum, nesterov=True, average=True, normalize=True),
        preconditioner=Kronecker(decay, _checks.count("factor_rank", factor_rank), max_side),
        rms=ADAM_RMS,
        weight_decay=weight_decay,
        out_axis=out_axis,
    )
    vectors = adam(learning_rate, momentum, 0.99, weight_decay=weight_decay)
    return stacked(ByShape(matrices, vectors), stack_axes)
