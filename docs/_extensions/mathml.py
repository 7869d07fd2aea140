"""Renders formulas as MathML, which browsers show without a script or a download."""

import re

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml
from sphinx.application import Sphinx
from sphinx.writers.html5 import HTML5Translator


def _mathml(node: nodes.Element, as_block: bool) -> str:
    markup = tex2mathml(node.astext(), as_block)
    # Browsers would stretch these to the tallest term of the whole formula.
    markup = re.sub("<mo>(?=[‖⟨⟩])", '<mo stretchy="false" lspace="0" rspace="0">', markup)
    # They also put no space between a function and its argument, as in `log N`.
    return markup.replace("<mo>&ApplyFunction;", '<mo rspace="0.17em">&ApplyFunction;')


def _inline(writer: HTML5Translator, node: nodes.math) -> None:
    writer.body.append(_mathml(node, as_block=False))
    raise nodes.SkipNode


def _block(writer: HTML5Translator, node: nodes.math_block) -> None:
    writer.body.append(f'<div class="formula">{_mathml(node, as_block=True)}</div>')
    raise nodes.SkipNode


def setup(app: Sphinx) -> dict[str, bool]:
    """Register with Sphinx."""
    app.add_html_math_renderer("mathml", (_inline, None), (_block, None))
    return {"parallel_read_safe": True}
