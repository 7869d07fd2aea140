"""Finding a data set's files."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

from ._download import cache_folder, download

PathLike: TypeAlias = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """A path that exists."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, not {path!r}")
    if not (expanded := Path(os.path.expanduser(path))).exists():
        raise FileNotFoundError(f"{expanded} does not exist")
    return expanded


def locate(path: PathLike | None, name: str, find: Callable[[PathLike], list[Path]]) -> list[Path]:
    """What ``find`` finds at ``path``; with no path, in the cache, after a download if need be."""
    if path is not None:
        return find(path)
    try:
        return find(cache_folder(name))
    except FileNotFoundError:
        pass  # Not downloaded here, where this error would pass for the cause of a failure.
    return find(download(name))


def find_files(
    path: PathLike, subfolders: Sequence[str], files: Sequence[Sequence[str]]
) -> list[Path]:
    """One path for each of ``files``, which lists every file's spellings, all from one folder.

    ``path`` is that folder, one of the files, or the folder above one of ``subfolders``.
    """
    root = as_path(path)
    if not root.is_dir():
        if not any(root.name in spellings for spellings in files):
            raise ValueError(f"{root} is not one of this data set's files, such as {files[0][0]}")
        root, subfolders = root.parent, ()
    # A subfolder's name is the better evidence: MNIST and Fashion-MNIST name their files alike.
    for folder in (*(root / name for name in subfolders), root):
        found = [[folder / name for name in names if (folder / name).is_file()] for names in files]
        if all(found):
            return [paths[0] for paths in found]
        if any(found):
            raise FileNotFoundError(f"{folder / files[found.index([])][0]} is missing")
    below = f", nor in {root / subfolders[0]}" if subfolders else ""
    raise FileNotFoundError(f"{files[0][0]} is not in {root}{below}")
