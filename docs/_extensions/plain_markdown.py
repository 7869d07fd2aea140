"""Lets the pages stay plain Markdown: index.md's tables make the sidebar, with no directive."""

import re

from docutils import nodes
from sphinx.application import Sphinx

_FIRST_LINK_OF_ROW = re.compile(r"^\| \[(.+?)\]\((.+?)\.md\)", re.MULTILINE)


def _toctree(section: str) -> str:
    caption = section.partition("\n")[0]
    entries = [f"{title} <{page}>" for title, page in _FIRST_LINK_OF_ROW.findall(section)]
    return "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}", *entries, "```", ""])


def _add_toctrees(app: Sphinx, page: str, source: list[str]) -> None:
    if page == app.config.root_doc:
        source[0] += "".join(map(_toctree, source[0].split("\n## ")[1:]))


def _trim_examples(app: Sphinx, doctree: nodes.document) -> None:
    """Drop the empty line that keeps doctest from reading a closing fence as output."""
    for block in doctree.findall(nodes.literal_block):
        block.rawsource = block.astext().rstrip()
        block[:] = [nodes.Text(block.rawsource)]


def setup(app: Sphinx) -> dict[str, bool]:
    """Register with Sphinx."""
    app.connect("doctree-read", _trim_examples)
    app.connect("source-read", _add_toctrees)
    return {"parallel_read_safe": True}
