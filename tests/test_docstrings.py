"""Every public function, class and method names each of its arguments under Parameters."""

import inspect
import pkgutil
import re

import pytest

import psd

MODULES = ["psd"] + [
    f"psd.{m.name}" for m in pkgutil.iter_modules(psd.__path__) if m.name[0] != "_"
]


def is_ours(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0] == "psd"


def public_callables(module):
    """Each with its name. A method that another library wrote is that library's to document."""
    for name in module.__all__:
        value = getattr(module, name)
        if callable(value) and is_ours(value):
            yield name, value
        if inspect.isclass(value):
            for method, member in inspect.getmembers(value, inspect.isroutine):
                if (method[0] != "_" or method == "__call__") and is_ours(member):
                    yield f"{name}.{method}", member


def arguments(value):
    try:
        return [name for name in inspect.signature(value).parameters if name != "self"]
    except ValueError:
        return []  # An exception that keeps the built-in constructor has no signature.


def described(value):
    """The names under Parameters. A record's fields may stand under Attributes."""
    headings = ["Parameters", "Other Parameters"] + ["Attributes"] * inspect.isclass(value)
    # A method with no docstring of its own has that of the method that it overrides.
    parts = re.split(r"^(\w[\w ]*)\n-{3,}$", inspect.getdoc(value) or "", flags=re.MULTILINE)
    sections = [
        text for name, text in zip(parts[1::2], parts[2::2], strict=True) if name in headings
    ]
    entries = re.findall(r"^[^\s:][^:\n]*", "\n".join(sections), flags=re.MULTILINE)
    return {name.strip(" *\\") for entry in entries for name in entry.split(",")}


def undescribed(value):
    return [name for name in arguments(value) if name not in described(value)]


@pytest.mark.parametrize("name", MODULES)
def test_every_argument_is_described(name):
    callables = dict(public_callables(pytest.importorskip(name)))
    assert callables
    faults = [f"{name} has no docstring" for name, x in callables.items() if not inspect.getdoc(x)]
    faults += [f"{name} omits {undescribed(x)}" for name, x in callables.items() if undescribed(x)]
    assert not faults, "\n".join(faults)


def test_a_mention_elsewhere_does_not_count():
    def function(x, y, *rest, scale=1, shift=0, size=2):
        """Add ``shift``.

        Parameters
        ----------
        x, y : arrays
            scale
        *rest

        Returns
        -------
        size : int
        """

    assert undescribed(function) == ["scale", "shift", "size"]
