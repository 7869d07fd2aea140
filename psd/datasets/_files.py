"""Finding a data set's files, and downloading them into the cache if need be."""

import contextlib
import gzip
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from .._extras import import_extra

PathLike: TypeAlias = str | os.PathLike[str]


class Source(NamedTuple):
    """Where a data set is published."""

    mirrors: Sequence[str]  # folders, tried in turn
    files: Mapping[str, str]  # each one's SHA-256


def _idx_files(*digests: str) -> dict[str, str]:
    kinds = "images-idx3", "labels-idx1"
    names = (f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in kinds)
    return dict(zip(names, digests, strict=True))


# By the folder in the cache.
SOURCES = {
    "mnist": Source(
        [
            "https://ossci-datasets.s3.amazonaws.com/mnist",
            "https://storage.googleapis.com/cvdf-datasets/mnist",
        ],
        _idx_files(
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
    ),
    "fashion-mnist": Source(
        [
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
            "https://storage.googleapis.com/tensorflow/tf-keras-datasets",
        ],
        _idx_files(
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
    ),
    "cifar10": Source(
        ["https://www.cs.toronto.edu/~kriz"],
        {
            "cifar-10-binary.tar.gz": (
                "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
            )
        },
    ),
    "silhouettes": Source(
        ["https://people.cs.umass.edu/~marlin/data"],
        {
            "caltech101_silhouettes_28_split1.mat": (
                "eb6735e8d84b1850fabc5590124aab1755e90c9fd28123585324398405e1e42a"
            )
        },
    ),
}
# Seconds of silence, while connecting or in a transfer, after which a mirror is given up.
TIMEOUT = 20.0
_GZIP_MAGIC = b"\x1f\x8b"
_PURPOSE = "downloading a data set"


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
    with contextlib.suppress(FileNotFoundError):
        return find(cache_folder(name))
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


@contextlib.contextmanager
def reading(source: object, kind: str) -> Iterator[None]:
    """Turn a library's failure to parse a file into a ValueError that names the file."""
    try:
        yield
    # gzip, tarfile, zipfile and SciPy raise many unrelated types, depending on where the damage is.
    except Exception as error:
        raise ValueError(f"{source} cannot be read as {kind}: {error}") from None


def unzipped(path: Path) -> bytes:
    """The contents of a plain or gzipped file."""
    content = path.read_bytes()
    with reading(path, "a gzip file"):
        return gzip.decompress(content) if content.startswith(_GZIP_MAGIC) else content


def cache_folder(name: str) -> Path:
    """Where the data set ``name`` is kept."""
    if chosen := os.environ.get("PSD_CACHE"):
        return Path(os.path.expanduser(chosen), name)
    return Path(import_extra("pooch", _PURPOSE).os_cache("spectral-descent"), name)


def download(name: str) -> Path:
    """The data set's folder in the cache, after fetching the files that it lacks."""
    folder = cache_folder(name)
    for file, digest in SOURCES[name].files.items():
        # pooch would replace a copy that a user has put here, if it was compressed anew.
        if not (folder / file).exists():
            _fetch(_mirrors(name), folder / file, digest)
    return folder


def _mirrors(name: str) -> Sequence[str]:
    if not (chosen := os.environ.get("PSD_MIRROR")):
        return SOURCES[name].mirrors
    return [] if chosen == "off" else [f"{chosen.rstrip('/')}/{name}"]


def _fetch(mirrors: Sequence[str], file: Path, digest: str) -> None:
    """The file appears only when it is whole and has this SHA-256."""
    failures = []
    for mirror in mirrors:
        pooch, url = import_extra("pooch", _PURPOSE), f"{mirror}/{file.name}"
        downloader = pooch.HTTPDownloader(progressbar=True, chunk_size=2**16, timeout=TIMEOUT)
        try:
            pooch.retrieve(url, f"sha256:{digest}", file.name, file.parent, downloader=downloader)
            return
        except (OSError, ValueError) as error:
            failures.append(f"{mirror} ({_reason(error)})")
    cause = f"from {' or '.join(failures)}" if failures else "while PSD_MIRROR is off"
    raise OSError(
        f"could not download {file.name} {cause}. Without a connection, give the folder of a "
        f"copy that you have, or put the file in {file.parent}. PSD_CACHE moves that folder"
    )


def _reason(error: BaseException) -> str:
    """The first error of a chain, which requests wraps in several lines of its own."""
    if isinstance(error, ValueError) and "hash" in str(error):
        return "what arrived has the wrong SHA-256, and was discarded"
    while inner := error.__cause__ or error.__context__:
        error = inner
    return getattr(error, "strerror", None) or str(error)
