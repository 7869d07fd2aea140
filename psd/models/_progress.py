"""Progress bars."""

from typing import Any

from tqdm.auto import tqdm


def progress_bar(progress: bool | None, *args: Any, **options: Any) -> tqdm:
    """A bar that shows if ``progress`` says so; with None, only in a terminal or a notebook."""
    return tqdm(*args, disable=None if progress is None else not progress, **options)
