"""The spectral bound on an RBM's negative log-likelihood.

The data's term is concave, so it lies below its tangent. ``log Z`` is a log-sum-exp over all
states, and curves by the variance of the change in their energies.
"""

import math

from .. import _tree
from .._tree import Leaves
from ..models import RBM
from ._arguments import alike, real
from ._norms import inner, norm


def rbm_smoothness(rbm: RBM) -> dict[str, float]:
    """Each parameter's smoothness: in the spectral norm for weights, the max norm for biases.

    With M visible and J hidden units they are ``M J``, ``M² / 4`` and ``J² / 4``, whatever the data
    and the parameters. For spins the last two are ``M²`` and ``J²``. Their inverses are step sizes
    at which SSD, with exact gradients, cannot raise the loss by moving one parameter. A third of
    each is safe for moving all three at once.

    Parameters
    ----------
    rbm : RBM

    Examples
    --------
    >>> psd.theory.rbm_smoothness(psd.models.RBM(6, 4))
    {'weight': 24.0, 'visible_bias': 9.0, 'hidden_bias': 4.0}
    """
    if not isinstance(rbm, RBM):
        raise TypeError(f"rbm must be a psd.models.RBM, not {rbm!r}")
    if rbm.units not in ("binary", "spin"):
        raise ValueError(f"the bound is for binary units and spins, not {rbm.units!r}")
    largest_variance = rbm.visible_units.width**2 / 4
    return {
        "weight": float(rbm.n_visible * rbm.n_hidden),
        "visible_bias": largest_variance * rbm.n_visible**2,
        "hidden_bias": largest_variance * rbm.n_hidden**2,
    }


def rbm_bound(rbm: RBM, value: float, grads: Leaves, steps: Leaves) -> float:
    """An upper bound on the mean negative log-likelihood after adding ``steps`` to the parameters.

    For a step ``U`` in the weights it is ``value + <G, U> + M J / 2 * ‖U‖²``, in the spectral norm.

    Parameters
    ----------
    rbm : RBM
    value : float
        The mean negative log-likelihood before the step.
    grads : dict of arrays
        Its exact gradients, with the names and shapes of the parameters.
    steps : dict of arrays
        The change in each parameter that moves.

    Examples
    --------
    >>> grads, steps = {"weight": np.eye(2)}, {"weight": -np.eye(2) / 2}
    >>> psd.theory.rbm_bound(psd.models.RBM(2, 2), 3.0, grads, steps)
    2.5
    """
    smoothness, value = rbm_smoothness(rbm), real("value", value)
    grads, steps = _tree.flatten("grads", grads), _tree.flatten("steps", steps)
    shapes = {name: shape for name, shape in rbm.param_shapes().items() if name in steps}
    _tree.require_shapes("steps", steps, shapes)
    _tree.require_shapes("grads", {name: grads[name] for name in grads if name in steps}, shapes)
    # The three changes in the energy may be correlated, so their standard deviations are added.
    deviation = 0.0
    for name in steps:
        gradient, step = alike(**{f"grads[{name!r}]": grads[name], f"steps[{name!r}]": steps[name]})
        value += inner(gradient, step)
        deviation += math.sqrt(smoothness[name]) * norm(step)
    return value + deviation**2 / 2
