"""psd's optimizers as Optax transformations. Importing this module imports Optax and JAX."""

from typing import Any

import jax
import optax

from . import _tree
from ._tree import Leaves, Tree
from .optim._stepping import is_optimizer

__all__ = ["transformation"]


def transformation(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """An optimizer as a transformation, for ``optax.chain`` and ``optax.apply_updates``.

    Its updates are whole steps, with the step size and the sign in them, so it ends a chain.

    Parameters
    ----------
    optimizer : object with ``init`` and ``step``
        For Flax's kernels, build it with ``out_axis=-1``.

    Examples
    --------
    >>> import jax, optax, psd.optax
    >>> tx = psd.optax.transformation(psd.optim.ssd(0.1))
    >>> params, grads = jax.numpy.zeros((2, 2)), jax.numpy.diag(jax.numpy.array([3.0, -4.0]))
    >>> updates, state = jax.jit(tx.update)(grads, tx.init(params), params)
    >>> print(np.array(optax.apply_updates(params, updates)).diagonal().round(3))
    [-0.7  0.7]
    """
    if not is_optimizer(optimizer):
        raise TypeError(f"optimizer must be one such as psd.optim.muon(0.01), not {optimizer!r}")

    def init(params: Tree) -> Any:
        leaves = _trained(params)
        return optimizer.init(leaves) if leaves else optax.EmptyState()

    def update(grads: Tree, state: Any, params: Tree = None, **_: Any) -> tuple[Tree, Any]:
        if params is None:
            raise ValueError("update needs the parameters: call update(grads, state, params)")
        leaves, given = _trained(params), dict(_tree.leaves_of(grads))
        if not leaves:
            return grads, state
        _tree.require_names("grads", given, dict(_tree.leaves_of(params)))
        moved, state = optimizer.step(leaves, {name: given[name] for name in leaves}, state)

        def change(name: str, param: Any) -> Any:
            if name in leaves:
                return moved[name] - leaves[name]
            return None if param is None else jax.numpy.zeros_like(param)

        return _tree.map_named(change, params), state

    return optax.GradientTransformationExtraArgs(init, update)


def _trained(params: Tree) -> Leaves:
    """The arrays of floats, in at least float32: an update may be below a weight's rounding."""
    arrays = {name: jax.numpy.asarray(x) for name, x in _tree.leaves_of(params) if x is not None}
    return {
        name: x.astype(jax.numpy.promote_types(x.dtype, "float32"))
        for name, x in arrays.items()
        if jax.numpy.issubdtype(x.dtype, jax.numpy.inexact)
    }
