"""An L1 penalty whose zeros are exact under any optimizer, by the orthant-wise method.

Each weight is given a sign before the step, and becomes 0 if the step ends on the other side
(Andrew and Gao 2007). A weight of 0 gets a sign only if its gradient outweighs the penalty.
"""

from typing import Any

from .._backend import Array, namespace

# One batch's gradient is mostly noise, so a mean over this many steps decides what leaves 0.
_MEMORY = 100
# A hidden unit with no weights has no gradient either, and never recovers. So the penalty takes
# this many steps to reach its strength, while the units find their features.
_RAMP = 200


def penalised(
    weight: Array, gradient: Array, l1: float, carry: Any
) -> tuple[Array, dict[str, Any]]:
    """The gradient with the penalty's, and the entries for the next carry."""
    xp, carry = namespace(weight), carry if isinstance(carry, dict) else {}
    steps, mean = min(carry.get("penalty_steps", 0) + 1, _RAMP), carry.get("mean_gradient", 0.0)
    l1, mean = l1 * steps / _RAMP, mean + (gradient - mean) / _MEMORY
    signs = xp.sign(xp.where(weight == 0, xp.clip(mean, -l1, l1) - mean, weight))
    entries = {"penalty_steps": steps, "mean_gradient": mean, "signs": signs}
    return (gradient + l1 * signs) * xp.abs(signs), entries


def projected(weight: Array, signs: Array) -> Array:
    """The weights, with 0 for those that have left their sign."""
    return namespace(weight).where(weight * signs <= 0, 0.0, weight)
