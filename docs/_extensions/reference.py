"""Writes a page of the API reference for each public module, from its ``__all__``.

A name such as `psd.fit`, in a docstring or in a page's inline code, becomes a link to its entry.
"""

import functools
import importlib
import inspect
import pkgutil
from pathlib import Path

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment

import psd
from psd._extras import missing

_ABSENT = missing("torch", "optax")
_SUBMODULES = [
    info.name
    for info in pkgutil.iter_modules(psd.__path__)
    if info.name[0] != "_" and info.name not in _ABSENT
]
MODULES = ["psd", *(f"psd.{name}" for name in _SUBMODULES)]


def _exports(module: str) -> dict[str, object]:
    loaded = importlib.import_module(module)
    values = {name: getattr(loaded, name) for name in loaded.__all__}
    return {name: value for name, value in values.items() if not inspect.ismodule(value)}


@functools.cache
def _homes() -> dict[str, str]:
    """Each public name's entry. What `psd` itself exports is described only there."""
    return {
        f"{module}.{name}": f"psd.{name}" if vars(psd).get(name) is value else f"{module}.{name}"
        for module in MODULES
        for name, value in _exports(module).items()
    }


def _is_public(kind: type) -> bool:
    return any(kind is value for module in MODULES for value in _exports(module).values())


def _methods(kind: type) -> list[str]:
    """Those that we wrote, inherited or not, unless a public base's entry describes them."""
    described = {name for base in filter(_is_public, kind.__mro__[1:]) for name in dir(base)}
    names = [name for name in dir(kind) if name[0] != "_" and name not in described]
    return [name for name in names if _is_our_code(getattr(kind, name))]


def _is_our_code(member: object) -> bool:
    function = member.fget if isinstance(member, property) else member
    is_ours = inspect.isroutine(function) and getattr(function, "__module__", "").startswith("psd.")
    return is_ours and ":meta private:" not in (inspect.getdoc(function) or "")


def _entry(name: str, value: object) -> str:
    if not inspect.isclass(value):
        return f".. auto{'function' if callable(value) else 'data'}:: {name}\n"
    lines = [f".. autoclass:: {name}"]
    if methods := _methods(value):
        lines.append(f"   :members: {', '.join(methods)}")
    if issubclass(value, Exception) or all(map(_is_public, value.__bases__)):
        lines.append("   :show-inheritance:")
    return "\n".join([*lines, ""])


def _page(module: str) -> str:
    exports = _exports(module)
    names = sorted(exports, key=lambda name: (not inspect.isfunction(exports[name]), name))
    own = [name for name in names if _homes()[f"{module}.{name}"] == f"{module}.{name}"]
    parts = [
        f"{module}\n{'=' * len(module)}\n",
        f".. automodule:: {module}\n",
        ".. autosummary::\n   :nosignatures:\n",
        "".join(f"   {name}\n" for name in names),
        *(_entry(name, exports[name]) for name in own),
    ]
    return "\n".join(parts)


def _write_pages(app: Sphinx) -> None:
    folder = Path(app.srcdir, "api")
    folder.mkdir(exist_ok=True)
    for stale in folder.glob("psd*.rst"):
        stale.unlink()
    for module in MODULES:
        (folder / f"{module}.rst").write_text(_page(module), encoding="utf-8")


def _list_pages(app: Sphinx, page: str, source: list[str]) -> None:
    if page == "api":
        source[0] += "\n```{toctree}\n:hidden:\n:glob:\napi/*\n```\n"


def _link_inline_code(app: Sphinx, doctree: nodes.document) -> None:
    for code in list(doctree.findall(nodes.literal)):
        name = code.astext().partition("(")[0]
        is_free = isinstance(code.parent, nodes.paragraph)
        if is_free and (name in MODULES or name in _homes()):
            link = pending_xref("", code.deepcopy(), refdomain="py", reftype="obj", reftarget=name)
            code.replace_self(link)


def _resolve_elsewhere(
    app: Sphinx, env: BuildEnvironment, link: pending_xref, text: nodes.Element
) -> nodes.reference | None:
    """Find a name that is short for one public name, or is described under another module."""
    ending = f".{link['reftarget']}"
    homes = {home for name, home in _homes().items() if f".{name}".endswith(ending)}
    if link["refdomain"] != "py" or len(homes) != 1:
        return None
    page = link.get("refdoc", env.docname)
    return env.domains["py"].resolve_xref(env, page, app.builder, "obj", homes.pop(), link, text)


def setup(app: Sphinx) -> dict[str, bool]:
    """Register with Sphinx."""
    app.connect("builder-inited", _write_pages)
    app.connect("source-read", _list_pages)
    app.connect("doctree-read", _link_inline_code)
    app.connect("missing-reference", _resolve_elsewhere)
    return {"parallel_read_safe": True}
