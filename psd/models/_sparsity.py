"""An L1 penalty whose zeros are exact under any optimizer, by the orthant-wise method.

Each weight is given a sign before the step, and becomes 0 if the step ends on the other side
(Andrew and Gao 2007). A weight of 0 gets a sign only if its gradient outweighs the penalty.
"""

from typing import Any

from .._backend import Array, namespace

# One batch's gradient is mostly noise, so a mean over this many steps decides what leaves 0.
_MEMORY = 100
# A hidden unit with no weights has no gradient either, and never recovers. So the penalty gains its
# strength over this many steps once a weight has reached 1, and more slowly before that.
_RAMP, _SLOWEST = 100, 0.02


def penalised(
    weight: Array, gradient: Array, l1: float, carry: Any
) -> tuple[Array, dict[str, Any]]:
    """The gradient with the penalty's, and the entries for the next carry."""
    xp, carry = namespace(weight), carry if isinstance(carry, dict) else {}
    pace = xp.clip(xp.max(weight**2), _SLOWEST, 1.0) / _RAMP
    strength = xp.minimum(carry.get("strength", 0.0) + pace, 1.0)
    mean = carry.get("mean_gradient", 0.0) * (1 - 1 / _MEMORY) + gradient / _MEMORY
    l1 = l1 * strength
    signs = xp.sign(xp.where(weight == 0, xp.clip(mean, -l1, l1) - mean, weight))
    entries = {"strength": strength, "mean_gradient": mean, "signs": signs}
    return (gradient + l1 * signs) * xp.abs(signs), entries


def projected(weight: Array, signs: Array) -> Array:
    """The weights, with 0 for those that have left their sign."""
    return namespace(weight).where(weight * signs <= 0, 0.0, weight)
