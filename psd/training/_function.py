"""A user's gradient function, as a model."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from .. import _tree
from .._backend import Array
from .._tree import Tree
from ..models import Model
from ._call import Call

# A pass over the data is cheap up to so many rows, and so many rows times unknowns or columns.
_FEW_ROWS, _LITTLE_WORK = 5000, 2**21


@dataclass(frozen=True)
class FunctionModel(Model):
    """``function(params, batch, rng) -> (loss, grads)``."""

    function: Callable[..., tuple[Any, Tree]]

    def initial_params(self, data: tuple[Array, ...], key: int) -> NoReturn:
        """A function has none."""
        raise TypeError("a function needs params= to start from")

    def batch_gradient(
        self, params: Tree, batch: tuple[Array, ...], carry: None, key: int
    ) -> tuple[Array, Tree, None]:
        """What the function returns."""
        result = self.function(params, batch, np.random.default_rng(key))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"the function must return (loss, grads), not {type(result).__name__}")
        return result[0], result[1], None


def as_model(model: Any) -> Model:
    """A model as it is, or a function wrapped as one."""
    if isinstance(model, Model):
        return model
    if isinstance(model, type) or not callable(model):
        raise TypeError(
            f"model must be a function or an instance of psd.models.Model, not {model!r}"
        )
    return FunctionModel(model)


def takes_all_rows(call: Call, data: tuple[Array, ...]) -> bool:
    """Whether a function that is given no batch size does without batches, and so without noise.

    A caller who chooses the optimizer, the epochs or the sampling counts on batches.
    """
    has_choices = (
        call.optimizer is not None or call.epochs is not None or call.sampling != "shuffle"
    )
    if isinstance(call.model, Model) or has_choices or not data:
        return False
    unknowns = sum(math.prod(getattr(x, "shape", ())) for _, x in _tree.leaves_of(call.params))
    rows, entries = data[0].shape[0], sum(math.prod(x.shape) for x in data)
    return rows <= _FEW_ROWS and max(rows * unknowns, entries) <= _LITTLE_WORK
