"""The operators and steps in other libraries, for one matrix or a stack, in either precision."""

import functools
import itertools

import numpy as np
import scipy.linalg
import scipy.sparse.linalg
import torch

from .. import peers

# Up to this side, a whole decomposition may beat an iterative or a randomized one.
_SMALL_SIDE = 200
# The steps from one eigendecomposition of a Kronecker factor to the next.
KRONECKER_CYCLE = 12


def is_small(x):
    return min(x.shape[-2:]) <= _SMALL_SIDE


def rank_for(x):
    return min(30, min(x.shape[-2:]) // 2)


def _svd(x):
    if isinstance(x, torch.Tensor):
        return torch.linalg.svd(x, full_matrices=False)
    if x.ndim > 2:
        return np.linalg.svd(x, full_matrices=False)
    # NumPy's works in float64 whatever it is given.
    return scipy.linalg.svd(x, full_matrices=False, check_finite=False)


def _in_each_library(function, x):
    arrays = [x] if x.is_cuda else [x, x.numpy()]
    return [functools.partial(function, array) for array in arrays]


def polar(x):
    left, _, right = _svd(x)
    return left @ right


def sharp(x):
    left, values, right = _svd(x)
    return left * values.sum(-1)[..., None, None] @ right


def levelled(x, rank):
    """Algorithm 5 from a whole SVD."""
    if rank >= min(x.shape[-2:]):
        return sharp(x)
    left, values, right = _svd(x)
    levels = (values / values[..., rank, None]).clip(max=1) * values[..., :rank].sum(-1)[..., None]
    return left * levels[..., None, :] @ right


def _stacked_approx_sharp(x, rank):
    left, values, right = torch.svd_lowrank(x, q=rank, niter=1)
    residual = torch.baddbmm(x, left * values[:, None], right.mT, alpha=-1)
    vector = torch.randn_like(x[:, :1])
    for _ in range(5):
        vector = vector @ residual.mT @ residual
        square = vector.norm(dim=-1, keepdim=True)
        vector /= square
    return residual.div_(square.sqrt()).baddbmm_(left, right.mT).mul_(values.sum(-1)[:, None, None])


def newton_schulz(x):
    wide = x.mT if x.shape[-2] > x.shape[-1] else x
    multiply_add = torch.addmm if x.ndim == 2 else torch.baddbmm
    wide = wide / (wide.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = wide @ wide.mT
        polynomial = multiply_add(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        wide = multiply_add(wide, polynomial, wide, beta=3.4445)
    return wide.mT if x.shape[-2] > x.shape[-1] else wide


def _flat(x):
    signs = x.sign() if isinstance(x, torch.Tensor) else np.sign(x)
    signs *= abs(x).sum(-1)[..., None]
    return signs


def _approx_sharps(x):
    rank, sketched = rank_for(x), peers.approx_sharp if x.ndim == 2 else _stacked_approx_sharp
    whole = _in_each_library(lambda array: levelled(array, rank), x)
    return [lambda: sketched(x, rank), *(whole if is_small(x) else [])]


def _randomized_svds(x):
    width = min(rank_for(x) + 10, *x.shape[-2:])
    whole = _in_each_library(_svd, x)
    return [lambda: torch.svd_lowrank(x, q=width, niter=2), *(whole if is_small(x) else [])]


def _spectral_norms(x):
    """The Gram matrix's eigenvalues are the quickest direct way, and ARPACK the iterative one."""
    wide = x.mT if x.shape[-2] > x.shape[-1] else x

    def direct(array):
        library = torch if isinstance(array, torch.Tensor) else np
        return library.linalg.eigvalsh(array @ array.mT)[..., -1] ** 0.5

    def iterative():
        options = {"k": 1, "tol": 0.03, "return_singular_vectors": False}
        return scipy.sparse.linalg.svds(x.numpy(), **options)[0]

    return _in_each_library(direct, wide) if is_small(x) or x.is_cuda else [iterative]


# From a tensor to the functions that do the operator's job on it.
OPERATORS = {
    "sharp": functools.partial(_in_each_library, sharp),
    "polar": functools.partial(_in_each_library, polar),
    "flat": functools.partial(_in_each_library, _flat),
    "approx_sharp": _approx_sharps,
    "newton_schulz": lambda x: [lambda: newton_schulz(x)],
    "randomized_svd": _randomized_svds,
    "spectral_norm": _spectral_norms,
}


def builtin(kind, **options):
    """The step of one of ``torch.optim``'s classes."""

    def steps(weight, gradient):
        weight.grad = gradient
        return [kind([weight], lr=1e-3, **options).step]

    return steps


def _in_place(step, approximate=False):
    """The step on a parameter's matrix, with each operator that may be the fastest there."""

    def steps(weight, gradient):
        weight, gradient = weight.flatten(1), gradient.flatten(1)
        slots = torch.zeros_like(weight), torch.zeros_like(weight)
        choices = [peers.approx_sharp] if min(weight.shape) > 30 else []
        choices += [lambda x: levelled(x, 30)] if is_small(weight) else []
        extras = [(operator,) for operator in choices] if approximate else [()]
        return [functools.partial(step, weight, gradient, *slots, *extra) for extra in extras]

    return steps


def _ssd(weight, gradient, mean, square):
    weight.sub_(sharp(gradient), alpha=1e-3)


def _muon(weight, gradient, mean, square):
    """As ``torch.optim.Muon``, but that works in bfloat16, which is slower on most CPUs."""
    direction = newton_schulz(gradient.lerp(mean.lerp_(gradient, 0.05), 0.95))
    weight.sub_(direction, alpha=3e-3 * 0.2 * max(weight.shape) ** 0.5)


def _adaspectral(weight, gradient, mean, square, operator):
    scale = square.addcmul_(gradient, gradient).sqrt().add_(1e-3).rsqrt_()
    weight.addcmul_(operator(gradient * scale), scale, value=-5e-4)


def _rms_scale(gradient, square):
    return square.mul_(0.95).addcmul_(gradient, gradient, value=0.05).sqrt().add_(1e-3).rsqrt_()


def _rmsspectral(weight, gradient, mean, square, operator):
    scale = _rms_scale(gradient, square)
    weight.addcmul_(operator(gradient * scale), scale, value=-5e-4)


def _adamspectral(weight, gradient, mean, square, operator):
    """Its damping is a constant, which spares it one of our reductions."""
    scale = _rms_scale(gradient, square)
    direction = operator(gradient.lerp(mean.lerp_(gradient, 0.1), 0.9).mul_(scale)).mul_(scale)
    weight.addcdiv_(direction, direction.norm(), value=-3e-3 * 0.2 * weight.numel() ** 0.5)


def kronspectral(weight, gradient):
    """The same factors at the same intervals, with no care for idle rows or unseen directions."""
    weight, gradient = (x.flatten(1) for x in (weight, gradient))
    if len(weight) < weight.shape[1]:
        weight, gradient = weight.T, gradient.T
    (long, short), counter, mean = weight.shape, itertools.count(), torch.zeros_like(weight)
    rank, squares = min(64, short, (long + 1) // 3), weight.new_zeros(long, 1)
    covariance, root = torch.eye(short).to(weight).repeat(2, 1, 1)
    vectors = torch.linalg.qr(weight.new_empty(long, rank).normal_())[0]
    values, shrinking = weight.new_ones(rank), weight.new_zeros(rank, 1)

    def whiten_rows(x):
        return x.addmm_(vectors, (vectors.T @ x).mul_(shrinking))

    def update(x, renews_root):
        sample = whiten_rows(x.clone())
        term = sample.T @ sample
        covariance.lerp_(term.mul_(short / term.trace()), 0.27)
        if renews_root:
            levels, basis = torch.linalg.eigh(covariance)
            torch.mm(basis * (levels.abs() + 1e-4).rsqrt(), basis.T, out=root)
        sample = x @ root
        along = (sample.T @ vectors).mul_(0.27 * long / sample.norm() ** 2)
        image = torch.addmm(vectors * (0.73 * values), sample, along)
        # A thin SVD by the Gram matrix, which is several times faster than the library's.
        levels, basis = torch.linalg.eigh(image.T @ image)
        torch.sqrt(levels.clamp_(min=1e-6), out=values)
        torch.mm(image, basis / values, out=vectors)
        other = (long - values.sum()).abs() / (long - rank) + 1e-4
        shrinking.copy_((other / values.clamp(min=other)).sqrt().sub_(1)[:, None])

    def step():
        term = torch.linalg.vecdot(gradient, gradient)[:, None]
        unit = term.sum().rsqrt().item()
        squares.mul_(0.9).add_(term, alpha=unit**2)
        scale = (squares / squares.max()).sqrt_().add_(0.03).rsqrt_()
        if (count := next(counter)) % 3 == 0:
            update(gradient * scale**2, count % KRONECKER_CYCLE == 0)
        mean.lerp_(gradient * unit, 0.1)
        direction = whiten_rows(mean.add(gradient, alpha=unit / 9).mul_(scale) @ root).mul_(scale)
        weight.addcdiv_(direction, direction.norm(), value=-3e-3 * 0.2 * weight.numel() ** 0.5)

    return [step]


# From a weight and its gradient to the functions that take the optimizer's step, in place.
STEPS = {
    "sgd": builtin(torch.optim.SGD, momentum=0.9, fused=True),
    "adagrad": builtin(torch.optim.Adagrad, fused=True),
    "rmsprop": builtin(torch.optim.RMSprop),
    "adam": builtin(torch.optim.Adam, fused=True),
    "ssd": _in_place(_ssd),
    "muon": _in_place(_muon),
    "adaspectral": _in_place(_adaspectral, approximate=True),
    "rmsspectral": _in_place(_rmsspectral, approximate=True),
    "adamspectral": _in_place(_adamspectral, approximate=True),
    "kronspectral": kronspectral,
}
