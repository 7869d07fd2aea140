"""`save` and `load`: a run as a checkpoint's manifest, and back."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ... import _checks, _tree
from ..._backend import namespace
from ..._device import DEVICES, to_device
from ..._tree import Tree
from ...optim._stepping import is_optimizer, stepper
from .._encoding import UnknownError, decode, differences, encode, encode_data, has_code
from .._fingerprints import Fingerprint
from .._run import Best, LoopState, Origin, Run, RunState
from . import _archive
from ._files import CheckpointError, checked_path, locked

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
        If any other file is there, or a run that is still going writes to the path.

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
    with locked(target):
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
        code, the optimizer has a stand-in that raises a TypeError when it is used.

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
    if not all(x.origin and "optimizer" in x.origin.defaults for x in (saved, run)):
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
    params = _tree.unflatten(run.params, _tree.flatten("params", run.params))
    loop = run.loop_state._asdict() | {"losses": np.array(run.loop_state.losses, float)}
    if best := run.loop_state.best:
        loop["best"] = {"loss": encode(best.loss)} | _fields(best.params, best.state)
    manifest = _fields(params, run.state) | {
        "optimizer": encode(run.optimizer, _probed_steps(run)),
        "history": encode({name: _column(name, x) for name, x in run.history.items()}),
        "origin": run.origin and _origin_fields(run.origin),
        "loop": loop,
    }
    _archive.write(path, manifest)


def _fields(params: Tree, state: RunState) -> dict[str, Any]:
    return {
        "params": encode_data("params", params),
        "optimizer_state": encode_data("the optimizer's state", state.optimizer),
        "carry": encode_data("the model's carry", state.carry),
        "step": int(state.step),
        "key": int(state.key),
        "seconds": float(state.seconds),
    }


def read(path: Path) -> Run:
    """The run in a file, on the host, and checked."""
    manifest = _archive.read(path)
    with _archive.blaming(path):
        if manifest["version"] == 1:
            manifest = _from_version_1(manifest)
        history = {
            name: _column(name, x).tolist() for name, x in decode(manifest["history"]).items()
        }
        run = Run(
            decode(manifest["params"]),
            _state(manifest),
            decode(manifest["optimizer"]),
            history,
            None if manifest["origin"] is None else _origin(manifest["origin"]),
            _loop_state(manifest["loop"]),
        )
        if not has_code(manifest["optimizer"]):
            state = _tree.retyped(run.state.optimizer, run.optimizer.init(run.params))
            run = replace(run, state=run.state._replace(optimizer=state))
        _require_consistent(run)
    return run


def _from_version_1(old: dict[str, Any]) -> dict[str, Any]:
    """A manifest of version 2. The old ``scales`` are in the stored optimizer's step sizes."""
    opening, origin = old["bookmark"]["opening"], old["origin"]
    if origin is not None:
        rows = origin["data"]["shapes"][0][0] if origin["data"]["shapes"] else 0
        epoch = math.ceil(rows / origin["batch_size"]) if origin["batch_size"] else 1
        # The file does not say whether these two were given. The default length was ten epochs.
        defaults = ["batch_size"]
        defaults += ["steps"] if origin["last_step"] - origin["first_step"] == 10 * epoch else []
        defaults += ["optimizer"] if origin.pop("has_default_optimizer") else []
        origin = {"ranks": 1, "defaults": defaults} | origin
    return old | {
        "optimizer_state": {"kind": "optimizer_state", "step": old["step"], "slots": old["slots"]},
        "carry": old["chains"],
        "origin": origin,
        "loop": old["bookmark"] | {"first_loss": opening[0][0] if opening else None, "trial": None},
    }


def _column(name: str, values: Any) -> np.ndarray:
    column = _checks.numeric(f"history[{name!r}]", values)
    if column.ndim != 1:
        raise ValueError(f"history[{name!r}] must be a list of numbers")
    return column


def _state(manifest: dict[str, Any]) -> RunState:
    return RunState(
        decode(manifest["optimizer_state"]),
        _checks.count("key", manifest["key"], minimum=0),
        decode(manifest["carry"]),
        _checks.number("seconds", manifest["seconds"], minimum=-math.inf),
        _checks.count("step", manifest["step"], minimum=0),
    )


def _origin_fields(origin: Origin) -> dict[str, Any]:
    start = origin.start and origin.start._asdict()
    return origin._asdict() | {"data": origin.data._asdict(), "start": start}


def _origin(fields: dict[str, Any]) -> Origin:
    start = None if fields["start"] is None else Fingerprint(**fields["start"])
    if unknown := sorted(fields.keys() - set(Origin._fields)):
        raise UnknownError(f"its origin has {unknown}, which this one does not know")
    for name, minimum in ("first_step", 0), ("last_step", 1), ("report_every", 1), ("ranks", 1):
        _checks.count(name, fields[name], minimum)
    if fields["batch_size"] is not None:
        _checks.count("batch_size", fields["batch_size"])
    fields = fields | {"defaults": list(fields["defaults"])}
    return Origin(**fields)._replace(data=Fingerprint(**fields["data"]), start=start)


def _loop_state(fields: dict[str, Any]) -> LoopState:
    def number(value: Any) -> float | None:
        return None if value is None else float(value)

    best = fields.get("best")
    return LoopState(
        number(fields["first_loss"]),
        _column("losses", fields["losses"]).tolist(),
        _checks.flag("awaits_callbacks", fields["awaits_callbacks"]),
        None if fields["trial"] is None else [number(x) for x in fields["trial"]],
        best and Best(float(decode(best["loss"])), decode(best["params"]), _state(best)),
    )


def _require_consistent(run: Run) -> None:
    """Refuse parts that do not belong together, as far as that shows without a user's code."""
    if not is_optimizer(run.optimizer):
        raise TypeError(f"the run's optimizer is a {type(run.optimizer).__name__}")
    if not isinstance(run.state, RunState):
        raise TypeError(f"the run's state must be a RunState, not a {type(run.state).__name__}")
    params = _tree.flatten("params", run.params)
    if not has_code(encode(run.optimizer)):
        stepper(run.optimizer, _tree.unflatten(run.params, params), run.state.optimizer)
    if model := run.model:
        model.check_params(run.params)
