"""How Sphinx builds the manual. Nothing here may need the network."""

import sys
from pathlib import Path

import psd

sys.path.insert(0, str(Path(__file__).parent / "_extensions"))

project = "psd"
release = psd.__version__

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "mathml",
    "plain_markdown",
    "reference",
]

# Only Markdown that a repository's viewer renders too.
myst_enable_extensions = ["dollarmath"]
myst_fence_as_directive = ["math"]
myst_heading_anchors = 3
# Dashes alone: quotes often belong to a value that readers will copy, as in "same".
smartquotes_action = "D"

default_role = "py:obj"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
# The docstrings give the shapes, which say more than the annotations.
autodoc_typehints = "none"
autosummary_generate = False
napoleon_google_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]
# Otherwise parameters that share a description would each repeat it.
napoleon_use_param = False
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"psd {release}"
html_math_renderer = "mathml"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_copy_source = False
html_show_copyright = False
