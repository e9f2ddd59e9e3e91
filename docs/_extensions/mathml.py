"""Write formulas as MathML, so that they need no script or network, and a bad one warns."""

import re

from docutils import nodes
from docutils.utils.math import MathError
from docutils.utils.math.latex2mathml import tex2mathml
from sphinx.util import logging


def visit(translator, node):
    block = isinstance(node, nodes.math_block)
    tag = "div" if block else "span"
    source = re.sub(r"\\dots\b", r"\\ldots", node.astext().strip())  # docutils lacks the first
    try:
        parts = [tex2mathml(part, as_block=block) for part in source.split("\n\n")]
    except MathError as error:
        logging.getLogger(__name__).warning("%s in %s", error, source, location=node)
    else:
        translator.body += [translator.starttag(node, tag, "", CLASS="math"), *parts, f"</{tag}>"]
    raise nodes.SkipNode


def setup(app):
    app.add_html_math_renderer("mathml", (visit, None), (visit, None))
    return {"parallel_read_safe": True}
