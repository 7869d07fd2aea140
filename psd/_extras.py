"""Importing what only an extra installs."""

import importlib
import os
import shlex
import subprocess
import sys
from types import ModuleType

# By the name of the import. A test holds these to setup.cfg.
REQUIREMENTS = {
    "matplotlib": "matplotlib>=3.9",
    "mpi4py": "mpi4py>=4",
    "pandas": "pandas>=2.2",
    "pooch": "pooch>=1.8",
    "sklearn": "scikit-learn>=1.6",
}


def install_command(*requirements: str) -> str:
    """The command that installs into this Python, however and wherever psd was installed."""
    words = [sys.executable, "-m", "pip", "install", *requirements]
    if os.name != "nt":
        return shlex.join(words)
    # Windows would read a bare `>` as a redirection.
    return " ".join([subprocess.list2cmdline(words[:4]), *(f'"{word}"' for word in words[4:])])


def import_extra(module: str, purpose: str) -> ModuleType:
    """The module, or an error with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        requirement = REQUIREMENTS[module.partition(".")[0]]
        package = requirement.partition(">")[0]
        message = f"{purpose} needs {package}. Run: {install_command(requirement)}"
        raise ModuleNotFoundError(message, name=module) from error
