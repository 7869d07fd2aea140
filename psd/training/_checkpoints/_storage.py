"""`save` and `load`: a run as a checkpoint's manifest, and back."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ... import _checks, _tree
from ..._backend import namespace
from ..._device import DEVICES, to_device
from ...models import RBM
from ...optim import Optimizer, State
from ...optim._optimizer import require_state
from ...optim._state import SKIPPED
from .._encoding import UnknownError, decode, differences, encode, has_code
from .._files import checked_path
from .._fingerprints import Fingerprint
from .._run import Bookmark, Origin, Run, RunState
from . import _archive
from ._archive import CheckpointError

# A user's schedule is recognised by its values at this many of the steps that were taken.
_PROBED_STEPS = 64


def save(path: str | os.PathLike[str], run: Run) -> None:
    """Write a run to one ``.npz`` file, which is either complete or not changed at all.

    Parameters
    ----------
    path : str or path
        Used as it is, with no suffix added. A file that is there is replaced only if it is a sound
        checkpoint of the same model and optimizer.
    run : Run
        From `fit`, a callback or `load`, on any device.

    Raises
    ------
    CheckpointError
        If any other file is there.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> run = psd.fit(psd.models.RBM(4, 2), np.eye(4), steps=3)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     psd.save(pathlib.Path(folder, "run.npz"), run)
    ...     loaded = psd.load(pathlib.Path(folder, "run.npz"))
    >>> loaded.state.step, loaded.optimizer == run.optimizer
    (3, True)
    """
    target = checked_path("path", path)
    if not isinstance(run, Run):
        raise TypeError(f"run must be a Run, as fit returns, not {type(run).__name__}")
    _require_consistent(run)
    if target.exists():
        refuse(target, changes_of_method(read(target), run))
    write(target, run)


def load(path: str | os.PathLike[str], device: str = "cpu") -> Run:
    """Read a run that `save` or ``fit(checkpoint=path)`` wrote. Nothing in the file is executed.

    Parameters
    ----------
    path : str or path
    device : {"cpu", "cuda"}
        Where to put the arrays, wherever they were when they were saved.

    Returns
    -------
    Run
        Its ``params``, ``state`` and ``optimizer`` go on in `fit` bit for bit. In place of your own
        schedule or geometry, the optimizer has a stand-in that raises a TypeError when it is used.

    Raises
    ------
    CheckpointError
        If the file is truncated, damaged, not a checkpoint, or from a newer release.
    """
    device = _checks.choice("device", device, DEVICES)
    run = read(checked_path("path", path))
    return run if device == "cpu" else to_device(run, device)


def _probed_steps(run: Run) -> list[int]:
    first, last = run.origin.first_step if run.origin else 0, run.state.step - 1
    steps = {first + (last - first) * i // (_PROBED_STEPS - 1) for i in range(_PROBED_STEPS)}
    return sorted(steps) if last >= first else []


def _layout(run: Run) -> Any:
    leaves = _tree.flatten("params", run.params).items()
    return encode(
        {name: f"float{namespace(x).finfo(x.dtype).bits} {tuple(x.shape)}" for name, x in leaves}
    )


def changes_of_method(saved: Run, run: Run, by_name: bool = True) -> Iterator[str]:
    """How the model and the optimizer differ. The default is one optimizer, whatever its length."""
    if saved.origin and run.origin:
        for change in differences("model", saved.origin.model, run.origin.model, by_name):
            yield f"a different model: {change}"
    for change in differences("params", _layout(saved), _layout(run), by_name):
        yield f"a different model: {change}"
    if not all(x.origin and x.origin.has_default_optimizer for x in (saved, run)):
        given = encode(run.optimizer, () if by_name else _probed_steps(saved))
        for change in differences("optimizer", encode(saved.optimizer), given, by_name):
            yield f"a different optimizer: {change}"


def refuse(path: Path, changes: Iterator[str]) -> None:
    """Raise an error for the first of these, if there is any."""
    if change := next(changes, None):
        raise CheckpointError(
            f"{path} holds a run with {change}. It was left as it is; for a new run, choose "
            "another path or delete it"
        )


def write(path: Path, run: Run) -> None:
    """Replace whatever is there."""
    state, losses = run.state, np.array(run.bookmark.losses, float)
    manifest = {
        "params": encode(_tree.unflatten(run.params, _tree.flatten("params", run.params))),
        "optimizer": encode(run.optimizer, _probed_steps(run)),
        "step": int(state.step),
        "slots": encode(state.optimizer.slots),
        "key": int(state.key),
        "chains": encode(state.chains),
        "seconds": float(state.seconds),
        "scales": encode(state.scales),
        "history": encode({name: _column(name, x) for name, x in run.history.items()}),
        "origin": run.origin and _origin_fields(run.origin),
        "bookmark": run.bookmark._asdict() | {"losses": losses},
    }
    _archive.write(path, manifest)


def read(path: Path) -> Run:
    """The run in a file, on the host, and checked."""
    manifest = _archive.read(path)
    with _archive.blaming(path):
        history = {
            name: _column(name, x).tolist() for name, x in decode(manifest["history"]).items()
        }
        run = Run(
            decode(manifest["params"]),
            _state(manifest),
            decode(manifest["optimizer"]),
            history,
            None if manifest["origin"] is None else _origin(manifest["origin"]),
            _bookmark(manifest["bookmark"]),
        )
        _require_consistent(run)
    return run


def _column(name: str, values: Any) -> np.ndarray:
    column = _checks.numeric(f"history[{name!r}]", values)
    if column.ndim != 1:
        raise ValueError(f"history[{name!r}] must be a list of numbers")
    return column


def _state(manifest: dict[str, Any]) -> RunState:
    chains, scales = decode(manifest["chains"]), decode(manifest.get("scales"))
    slots = {
        name: {slot: _checks.numeric(f"state[{name!r}]", x) for slot, x in own.items()}
        for name, own in decode(manifest["slots"]).items()
    }
    step = _checks.count("step", manifest["step"], minimum=0)
    for name, own in slots.items():
        if SKIPPED in own and _checks.count(f"{SKIPPED} of {name!r}", own[SKIPPED][()], 0) > step:
            raise ValueError(f"{name!r} has {SKIPPED} {own[SKIPPED]} of {step} steps")
    return RunState(
        State(step, slots),
        _checks.count("key", manifest["key"], minimum=0),
        None if chains is None else _checks.floats("chains", chains),
        _checks.number("seconds", manifest["seconds"], minimum=-math.inf),
        scales and {name: _checks.number(f"scales[{name!r}]", x) for name, x in scales.items()},
    )


def _origin_fields(origin: Origin) -> dict[str, Any]:
    start = origin.start and origin.start._asdict()
    return origin._asdict() | {"data": origin.data._asdict(), "start": start}


def _origin(fields: dict[str, Any]) -> Origin:
    start = None if fields["start"] is None else Fingerprint(**fields["start"])
    if unknown := sorted(fields.keys() - set(Origin._fields)):
        raise UnknownError(f"its origin has {unknown}, which this one does not know")
    for name, minimum in ("first_step", 0), ("last_step", 1), ("report_every", 1):
        _checks.count(name, fields[name], minimum)
    _checks.count("ranks", fields.get("ranks", 1))
    return Origin(**fields)._replace(data=Fingerprint(**fields["data"]), start=start)


def _bookmark(fields: dict[str, Any]) -> Bookmark:
    opening = [
        [None if loss is None else float(loss), *map(float, peaks)]
        for loss, *peaks in fields["opening"]
    ]
    losses = _column("losses", fields["losses"]).tolist()
    return Bookmark(opening, losses, _checks.flag("awaits_callbacks", fields["awaits_callbacks"]))


def _require_consistent(run: Run) -> None:
    """Refuse parts that do not belong together, as far as that shows without a user's code."""
    if not isinstance(run.optimizer, Optimizer):
        raise TypeError(f"the run's optimizer is a {type(run.optimizer).__name__}")
    if not isinstance(run.state, RunState):
        raise TypeError(f"the run's state must be a RunState, not a {type(run.state).__name__}")
    leaves, state = _tree.flatten("params", run.params), run.state.optimizer
    _tree.require_names("state", state.slots, leaves)
    if not has_code(encode(run.optimizer)):
        require_state(run.optimizer.checked_rules(leaves), leaves, state)
    if model := run.model:
        _tree.require_shapes("params", leaves, model.param_shapes())
    if isinstance(model, RBM) and run.state.chains is not None:
        model._states("chains", run.state.chains, model.n_hidden)
