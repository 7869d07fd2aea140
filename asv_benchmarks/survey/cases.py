"""An input of the survey, and the base of its races."""

import contextlib
import dataclasses

import numpy as np
import torch

import psd

from ..measuring import limited_threads, seconds, typical_seconds
from ..racing import Race, label, race

_BUDGET = 0.025
# Calls that take longer average out the noise by themselves.
_LONG_SECONDS = 0.5


@dataclasses.dataclass(frozen=True, repr=False)
class Case:
    size: tuple | str
    dtype: str = "float32"
    rows: int | None = None
    tensors: bool = False  # whether psd is given PyTorch's arrays
    threads: int | None = None  # None is all the machine's

    def __repr__(self):
        notes = {
            f"{self.rows} rows": self.rows,
            self.dtype: self.dtype != "float32",
            "tensors": self.tensors,
            f"{self.threads} thread": self.threads,
        }
        return label(self.size, *(note for note, holds in notes.items() if holds))


class Survey(Race):
    """Each function of a table, on each of some cases, against its fastest peer."""

    param_names = ("function", "case")
    turns = 3

    def names(self, function, case):
        return function if self.device == "cpu" else f"{function} on a GPU", str(case)

    def setup(self, function, case):
        self.case, self.generator = case, np.random.default_rng(0)
        self.limits = contextlib.ExitStack()
        if case.threads:
            self.limits.enter_context(limited_threads(case.threads))
        super().setup(function, case)

    def teardown(self, function, case):
        self.limits.close()

    def placed(self, array):
        """Ours and the peer's view of one array, in the case's precision, on the device."""
        if array.dtype.kind != "i":
            array = array.astype(self.case.dtype, copy=False)
        array = psd.to_device(array, self.device)
        tensor = torch.from_dlpack(array)
        return tensor if self.case.tensors else array, tensor

    def normal(self, shape):
        return self.placed(self.generator.standard_normal(shape, self.case.dtype))

    def initial(self, model):
        """Parameters for us, and a copy for the peer, which may write to it."""
        pairs = {name: self.placed(param) for name, param in model.init(rng=0).items()}
        ours = {name: array for name, (array, _) in pairs.items()}
        return ours, {name: tensor.clone() for name, (_, tensor) in pairs.items()}

    def result(self):
        """A heat chooses among the peers, so that slow ones do not run in every round."""
        first = {peer: seconds(peer, self.device) for peer in self.peers}
        peer = min(first, key=first.get)
        if first[peer] < _LONG_SECONDS and len(first) > 1:
            peer = min(first, key=lambda f: typical_seconds(f, _BUDGET, self.device))
        rounds = self.turns if first[peer] < _LONG_SECONDS else 1
        options = {"budget": _BUDGET, "warm_up": False, "device": self.device}
        return race(self.ours, peer, rounds=rounds, **options)
