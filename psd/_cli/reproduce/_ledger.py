"""What a reproduction keeps on disk: its results, and a checkpoint of the run in progress."""

import json
from pathlib import Path
from typing import Any

from ...training._checkpoints._files import replacing


class Ledger:
    """The JSON file of one reproduction. It refuses to mix results of different settings."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path = path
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
        """Write the results."""
        with replacing(self.path) as file:
            file.write(json.dumps(self.record, indent=1).encode())

    def checkpoint(self, optimizer: str, steps: int) -> Path:
        """Where a run is kept until its result is saved."""
        return self.path.with_suffix(f".{optimizer}-{steps}.npz")
