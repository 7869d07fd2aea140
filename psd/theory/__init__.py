"""The bounds behind spectral descent, and diagnostics that say whether it suits a problem.

Equation numbers are those of the supplement to Carlson, Collins, Hsieh, Carin and Cevher,
*Preconditioned Spectral Descent for Deep Learning* (NIPS 2015).
"""

from ._log_sum_exp import (
    Gap,
    composite_majorization,
    log_sum_exp,
    lse_bound,
    lse_gap,
    lse_smoothness,
    lse_smoothness_floor,
)
from ._networks import layer_smoothness, softmax_bound, ssd_extras, ssd_step_sizes
from ._norms import dual_norm, guaranteed_decrease, majorization, minimizing_step, norm
from ._quadratic import best_step, condition_number, contraction, stable_step, step_count
from ._rbm import rbm_bound, rbm_smoothness
from ._smoothness import Comparison, compare_geometries, local_smoothness

__all__ = [
    "Comparison",
    "Gap",
    "best_step",
    "compare_geometries",
    "composite_majorization",
    "condition_number",
    "contraction",
    "dual_norm",
    "guaranteed_decrease",
    "layer_smoothness",
    "local_smoothness",
    "log_sum_exp",
    "lse_bound",
    "lse_gap",
    "lse_smoothness",
    "lse_smoothness_floor",
    "majorization",
    "minimizing_step",
    "norm",
    "rbm_bound",
    "rbm_smoothness",
    "softmax_bound",
    "ssd_extras",
    "ssd_step_sizes",
    "stable_step",
    "step_count",
]
