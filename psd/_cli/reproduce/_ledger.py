"""What a reproduction keeps on disk: its results, and the state of the run in progress."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from ...optim import State
from ...training import Run, RunState


def _replace(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Write a whole file or none of it, whenever the process is killed."""
    draft = path.with_name(path.name + ".part")
    with draft.open("wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


class Ledger:
    """The JSON file of one reproduction. It refuses to mix results of different settings."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self._progress = path, path.with_suffix(".progress.npz")
        self.record = {"settings": json.loads(json.dumps(settings)), "sweeps": {}, "runs": []}
        if not path.exists():
            return
        try:
            found = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not JSON ({error}); choose another --output") from None
        is_ours = isinstance(found, dict) and found.keys() == self.record.keys()
        if not is_ours or found["settings"] != self.record["settings"]:
            raise ValueError(f"{path} holds the results of other settings; choose another --output")
        self.record = found

    def finished(self, optimizer: str, steps: int) -> dict[str, Any] | None:
        """The result of a run that is done."""
        runs = self.record["runs"]
        return next((r for r in runs if (r["optimizer"], r["budget"]) == (optimizer, steps)), None)

    def save(self) -> None:
        """Write the results. No run is in progress any more."""
        _replace(self.path, lambda file: file.write(json.dumps(self.record, indent=1).encode()))
        self._progress.unlink(missing_ok=True)

    def _identity(self, label: str) -> str:
        return json.dumps([self.record["settings"], label])

    def save_progress(self, label: str, run: Run, curve: dict[str, list[float]]) -> None:
        """Keep all that `progress` needs to go on with a run."""
        state, arrays = run.state, {f"params/{name}": param for name, param in run.params.items()}
        for name, slots in state.optimizer.slots.items():
            arrays |= {f"slots/{name}/{slot}": array for slot, array in slots.items()}
        if state.chains is not None:
            arrays["chains"] = state.chains
        notes = json.dumps([self._identity(label), state.step, state.key, state.seconds, curve])
        _replace(self._progress, lambda file: np.savez(file, notes=notes, **arrays))

    def progress(self, label: str) -> tuple[Any, RunState, dict[str, list[float]]] | None:
        """The parameters, state and curve of this run, if it was interrupted."""
        if not self._progress.exists():
            return None
        with np.load(self._progress) as file:
            identity, step, key, seconds, curve = json.loads(file["notes"].item())
            if identity != self._identity(label):
                return None

            def under(prefix: str) -> dict[str, Any]:
                return {n.removeprefix(prefix): file[n] for n in file if n.startswith(prefix)}

            params = under("params/")
            slots = {name: under(f"slots/{name}/") for name in params}
            return params, RunState(State(step, slots), key, file.get("chains"), seconds), curve
