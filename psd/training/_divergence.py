"""Noticing that a run has diverged."""

import math
import operator
import sys
from typing import Any, NamedTuple

from .._backend import Array, on_host
from .._tree import Leaves
from ..optim._optimizer import Peaks, fetch_peaks
from ._run import Run

# Bounds the numbers that are held, and the work that is wasted after a run has diverged.
_MAX_UNREAD_ON_DEVICE = 500
# The rise of the loss that shows large weights to be a fault. Noise alone doubles a batch's loss.
_LOSS_RISE = 100
# The loss is read with the peaks, under a name that no parameter can have.
_LOSS: Any = None


class DivergenceError(ArithmeticError):
    """Training has blown up.

    Attributes
    ----------
    message : str
    step : int
        The step that failed, counted from 1.
    parameter : str
        The one that is not finite, or has grown the most.
    run : Run
        The run up to the last step that was seen to be sound.
    """

    def __init__(self, message: str, step: int, parameter: str, run: Run) -> None:
        super().__init__(message, step, parameter, run)
        self.message, self.step, self.parameter, self.run = message, step, parameter, run

    def __str__(self) -> str:
        return self.message


class Fault(NamedTuple):
    """The first three arguments of a `DivergenceError`, and the number of the batch at fault."""

    message: str
    step: int
    parameter: str
    batch: int


class Watch:
    """Collects each step's loss and largest weights, its "peaks", and checks them.

    On the host it reads them at once, and on a GPU only now and then, since that means a wait.
    What it has read is kept by step, so a reading that is interrupted can be done again.
    """

    def __init__(self, peaks: Leaves, factor: float, run: Run) -> None:
        """``peaks`` are those of the start, and ``run`` is the way from there so far."""
        # Limits are finite, so that an infinite peak is past its own.
        self.limits = {
            k: min(factor * max(float(x), 1.0), sys.float_info.max) for k, x in peaks.items()
        }
        self.factor = factor
        self.max_unread = 1 if on_host(next(iter(peaks.values()))) else _MAX_UNREAD_ON_DEVICE
        self.first_loss, losses = run.loop_state.first_loss, run.loop_state.losses
        self._usual_loss = 1.0
        self.pending: dict[int, Peaks] = {}
        self.losses = dict(enumerate(losses, run.state.step + 1 - len(losses)))
        self._step, self._peaks = 0, dict.fromkeys(peaks, 0.0)

    def note(self, step: int, loss: Array | None, peaks: Peaks) -> bool:
        """Remember a step's numbers without reading them. Say whether it is time to `read`."""
        if loss is not None:
            peaks.add(_LOSS, loss)
        self.pending[step] = peaks
        return len(self.pending) >= self.max_unread

    def read(self) -> Fault | None:
        """Read what is pending. Return the first fault."""
        if self.max_unread > 1:
            fetch_peaks([*self.pending.values()])
        for step, unread in self.pending.items():
            loss = (peaks := unread.read()).pop(_LOSS, None)
            # A parameter with no gradient has no peak, but is as large as it was.
            self._step, self._peaks = step, self._peaks | peaks
            if fault := self.judge(loss):
                return fault
            if loss is not None:
                self.losses[step] = loss
        self.pending = {}
        return None

    def allows(self, loss_at_start: float) -> bool:
        """Take in the starting weights' loss on another batch. Whether that raises the limits."""
        raises = self._usual_loss < abs(loss_at_start) < math.inf
        self._usual_loss = abs(loss_at_start) if raises else self._usual_loss
        return raises

    @property
    def has_large_weights(self) -> bool:
        """Whether the latest step left weights past their limit, which only a loss can excuse."""
        return not all(map(operator.le, self._peaks.values(), self.limits.values()))

    def judge(self, loss: float | None) -> Fault | None:
        """As `read`, for the latest step that was read, with this loss."""
        step, peaks = self._step, self._peaks
        if self.first_loss is None:
            self.first_loss = loss
        scale = max(abs(self.first_loss or 0.0), self._usual_loss)
        is_wild = loss is not None and (loss > 100 * self.factor * scale or not math.isfinite(loss))
        if not (is_wild or self.has_large_weights):
            return None
        broken = [name for name, peak in peaks.items() if not math.isfinite(peak)]
        name = broken[0] if broken else max(peaks, key=lambda name: peaks[name] / self.limits[name])
        if broken:
            cause = f"{name!r} or its gradient is not finite"
        elif is_wild:
            cause = f"the loss went from {self.first_loss:.3g} to {loss:.3g}, led by {name!r}"
        elif loss is None or loss > _LOSS_RISE * scale:
            cause = f"{name!r} grew to {peaks[name]:.3g}"
        else:
            # Weights may be large because the targets are, and then the loss stays near its start.
            return None
        message = f"training diverged at step {step}: {cause}. Try a smaller step size."
        return Fault(message, step, name, step - 1)
