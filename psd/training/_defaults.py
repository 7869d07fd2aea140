"""The optimizer that `psd.fit` uses when it is given none."""

from .. import optim
from ..models import RBM, Model


def default_optimizer(model: Model, steps: int, batch_size: int) -> optim.Optimizer:
    """One that suits the model, with a schedule that ends after ``steps``."""
    if isinstance(model, RBM):
        return optim.rmsspectral(optim.LinearDecay(2.5e-4, steps, hold=0.5))
    return optim.adamspectral(optim.LinearDecay(6e-3, steps, hold=0.5))
