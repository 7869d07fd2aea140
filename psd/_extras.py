"""Importing what only an extra installs."""

import importlib
import importlib.util
import shlex
import shutil
import subprocess
import sys
from types import ModuleType

# By the name of the import. A test holds these to setup.cfg.
REQUIREMENTS = {
    "Bio": "biopython>=1.85",
    "matplotlib": "matplotlib>=3.9",
    "mpi4py": "mpi4py>=4.1",
    "pandas": "pandas>=2.2.2",
    "pooch": "pooch>=1.8",
    "sklearn": "scikit-learn>=1.7",
}
# mpi4py's wheel holds no MPI library.
COMPANIONS = {} if sys.platform == "win32" else {"mpi4py": "mpich>=4.3"}


def _quoted(*words: str) -> str:
    if sys.platform != "win32":
        return shlex.join(words)
    # Windows would read a bare `>` as a redirection.
    return " ".join(f'"{w}"' if ">" in w else subprocess.list2cmdline([w]) for w in words)


def install_command(*requirements: str) -> str:
    """The command that installs into this Python, however and wherever psd was installed."""
    with_pip = _quoted(sys.executable, "-m", "pip", "install", *requirements)
    if importlib.util.find_spec("pip"):
        return with_pip
    # The environments that uv makes have no pip.
    if shutil.which("uv"):
        return _quoted("uv", "pip", "install", "--python", sys.executable, *requirements)
    return f"{_quoted(sys.executable, '-m', 'ensurepip')} && {with_pip}"


def missing(*packages: str) -> list[str]:
    """Those that are not installed. None is imported."""
    return [name for name in packages if not importlib.util.find_spec(name)]


def advice(purpose: str, *packages: str) -> str:
    """What ``purpose`` needs, and one command that installs it all."""
    requirements = [REQUIREMENTS[name] for name in packages]
    names = " and ".join(requirement.partition(">")[0] for requirement in requirements)
    requirements += [COMPANIONS[name] for name in packages if name in COMPANIONS]
    return f"{purpose} needs {names}. Run: {install_command(*requirements)}"


def import_extra(module: str, purpose: str) -> ModuleType:
    """The module, or an error with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(advice(purpose, module.partition(".")[0]), name=module) from error
