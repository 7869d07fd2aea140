"""Progress bars."""

from typing import Any, TypeAlias

Bar: TypeAlias = Any


def progress_bar(progress: bool | None, *args: Any, **options: Any) -> Bar:
    """A bar that shows if ``progress`` says so; with None, only in a terminal or a notebook."""
    # It takes a tenth of the time of importing the whole package.
    from tqdm.auto import tqdm

    return tqdm(*args, disable=None if progress is None else not progress, **options)
