"""Importing what only the ``demo`` extra installs."""

import importlib
from types import ModuleType


def import_extra(module: str, package: str, purpose: str) -> ModuleType:
    """The module, or an error that says how to install ``package``."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        advice = 'run pip install ".[demo]" in a clone of this project'
        raise ModuleNotFoundError(f"{purpose} needs {package}: {advice}", name=module) from error
