"""Sphinx settings."""

import re
from typing import Any

from docutils import nodes
from latex2mathml.converter import convert

from ossdg_components import __version__

project = "ossdg_components"
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
exclude_patterns = ["_build", "_tables"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 2
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"
add_module_names = False
napoleon_custom_sections = ["Shape"]
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"
viewcode_follow_imported_members = True
html_theme = "furo"
html_title = project
html_show_copyright = False
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_math_renderer = "mathml"

# Intersphinx would download inventories, and the site must build offline.
_TORCH, _TIMM = "https://docs.pytorch.org/docs/stable", "https://huggingface.co/docs/timm"
external_links = {
    **{
        f"torch.{name}": f"{_TORCH}/generated/torch.{name}.html"
        for name in (
            *("compile", "func.grad", "vmap", "nn.CrossEntropyLoss", "nn.Module", "nn.Sequential"),
            "nn.parallel.DistributedDataParallel",
        )
    },
    **{
        f"torch.{name}": f"{_TORCH}/{name}.html"
        for name in ("distributed.checkpoint", "export", "func", "fx")
    },
    "torch.Tensor": f"{_TORCH}/tensors.html",
    "torch.hub.get_dir": f"{_TORCH}/hub.html#torch.hub.get_dir",
    "torch.utils.data.Dataset": f"{_TORCH}/data.html#torch.utils.data.Dataset",
    "timm": f"{_TIMM}/en/index",
    "timm.create_model": f"{_TIMM}/reference/models#timm.create_model",
    "timm.optim": f"{_TIMM}/reference/optimizers",
}


def _mathml(latex: str, display: str = "inline") -> str:
    """The converter sets a function's name tight against its argument."""
    spaced = re.sub(r"\\(ln|log|exp|operatorname\{\w+\}) ", r"\\,\g<0>\\,", latex)
    markup: str = convert(spaced, display=display)
    return markup


def _write_math(translator: Any, node: nodes.Element) -> None:
    """Browsers draw MathML themselves, so formulas need no script and no network."""
    if isinstance(node, nodes.math):
        translator.body.append(_mathml(node.astext()))
    else:
        for line in node.astext().split(r"\\") if "cases" not in node.astext() else [node.astext()]:
            translator.body.append(f'<div class="formula">{_mathml(line, "block")}</div>')
    raise nodes.SkipNode


def _resolve_external_link(
    app: Any, environment: Any, node: nodes.Element, content: nodes.Element
) -> nodes.reference | None:
    url = external_links.get(node["reftarget"])
    return nodes.reference("", "", content, refuri=url, internal=False) if url else None


def setup(app: Any) -> None:
    app.connect("missing-reference", _resolve_external_link)
    app.add_html_math_renderer("mathml", (_write_math, None), (_write_math, None))
