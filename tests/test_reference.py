"""The API reference: each public name's example, parameters, shapes, formula and links."""

import dataclasses
import doctest
import importlib
import inspect
import pkgutil
import re
import runpy
import textwrap
from pathlib import Path

import pytest
from sphinx.pycode import ModuleAnalyzer
from torch import nn

from ossdg_components import Score, StyleLayer
from ossdg_components.methods import Method

ROOT = Path(__file__).parents[1]
PAGES = "\n".join(path.read_text("utf-8") for path in (ROOT / "docs" / "reference").glob("*.md"))
DIRECTIVE = re.compile(r"^\.\. (?:auto\w+|data):: (\w+)\n((?: .*\n|\n)*)", re.MULTILINE)
PAGE_TEXTS = {name: textwrap.dedent(text) for name, text in DIRECTIVE.findall(PAGES)}
PUBLIC = {
    name: getattr(package, name)
    for suffix in ("", ".data", ".methods", ".training")
    for package in [importlib.import_module(f"ossdg_components{suffix}")]
    for name in package.__all__
}
CALLABLES = [n for n, value in PUBLIC.items() if inspect.isclass(value) or inspect.isroutine(value)]
NEEDS_DOWNLOAD = {"ClipMasker", "SaliencyMasker", "TextEncoder", "benchmark", "run_suite"}
# These are base classes or procedures, or their docstring links to the page with the formula.
WITHOUT_FORMULA = {"Score", "StyleLayer", "CombinedScore", "calibrate_score", "mix_across_domains"}


def get_text(name):
    """Return what the reference shows for ``name``, without the docstrings of its members."""
    return f"{PUBLIC[name].__doc__ if name in CALLABLES else ''}\n{PAGE_TEXTS[name]}"


def get_description(name):
    """Return the text without examples, and that of the name that it delegates to, if any."""
    text = re.sub(r"^ *(>>>|\.\.\.) .*", "", get_text(name), flags=re.MULTILINE)
    match = re.search(r":\w+:`(\w+)`(?:, which|\.\s+That class) gives the formula", text)
    return text + get_description(match[1]) if match else text


def is_subclass(value, *bases):
    return inspect.isclass(value) and issubclass(value, bases)


def list_fields(value):
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value) if field.repr]
    return getattr(value, "_fields", [])


def list_parameters(value):
    if is_subclass(value, Exception):
        return []
    parameters = inspect.signature(value).parameters.values()
    return [parameter for parameter in parameters if parameter.name not in ("args", "kwargs")]


def test_each_public_name_has_an_entry_with_an_example():
    assert PUBLIC.keys() - PAGE_TEXTS.keys() == set()
    assert [name for name in PUBLIC if ">>>" not in get_text(name)] == []


def test_only_examples_that_need_a_download_are_skipped():
    finder = doctest.DocTestFinder()
    skipped = {
        name
        for name in CALLABLES
        for test in finder.find(PUBLIC[name])
        if any(example.options.get(doctest.SKIP) for example in test.examples)
    }
    assert skipped <= NEEDS_DOWNLOAD


@pytest.mark.parametrize("name", [name for name, text in PAGE_TEXTS.items() if ">>>" in text])
def test_example_on_a_reference_page_runs(name, doctest_namespace, example_directory, monkeypatch):
    monkeypatch.chdir(example_directory)
    namespace = doctest_namespace | {"__name__": "__main__"}
    test = doctest.DocTestParser().get_doctest(PAGE_TEXTS[name], namespace, name, None, 0)
    assert doctest.DocTestRunner(verbose=False).run(test).failed == 0


def test_each_parameter_and_field_is_described():
    missing = []
    for name in CALLABLES:
        value, text = PUBLIC[name], get_description(name)
        if fields := list_fields(value):
            documented = ModuleAnalyzer.for_module(value.__module__).find_attr_docs()
            expected = [field for field in fields if (name, field) not in documented]
        else:
            # A Shape section describes the tensors, and Method the arguments of its subclasses.
            expected = [
                p.name for p in list_parameters(value) if not is_described_by_shape(p, text)
            ]
            text += Method.__doc__ * is_subclass(value, Method)
        missing += [(name, word) for word in expected if not re.search(rf"\b{word}\b", text)]
    assert missing == []


def is_described_by_shape(parameter, text):
    return has_tensor_type(parameter) and "Shape" in text


def has_tensor_type(parameter):
    return str(parameter.annotation) in ("<class 'torch.Tensor'>", "torch.Tensor | None")


def test_modules_and_tensor_functions_give_their_shapes():
    missing = []
    for name in CALLABLES:
        value, text = PUBLIC[name], get_description(name)
        text += get_description("Method") * is_subclass(value, Method)
        if inspect.isroutine(value):
            needs_shapes = any(map(has_tensor_type, list_parameters(value)))
        else:
            needs_shapes = is_subclass(value, nn.Module)
        if needs_shapes and not re.search(r"Shape|:math:`\([BN]", text):
            missing.append(name)
    assert missing == []


def test_losses_scores_metrics_and_style_layers_give_their_formula():
    names = {
        name
        for name in CALLABLES
        if not list_fields(PUBLIC[name])
        and (
            re.search(r"\.(losses|openset|style\.(?!fused))", PUBLIC[name].__module__)
            or is_subclass(PUBLIC[name], Score, StyleLayer)
        )
    }
    with_formula = {name for name in names if re.search(r"\.\. math::", get_description(name))}
    assert names - with_formula <= WITHOUT_FORMULA


def test_each_reference_to_torch_or_timm_has_a_link():
    links = runpy.run_path(str(ROOT / "docs" / "conf.py"))["external_links"]
    sources = [*(ROOT / "ossdg_components").rglob("*.py"), *(ROOT / "docs").rglob("*.md")]
    role = re.compile(r"[:{](?:class|func|meth|mod)[:}]`~?((?:torch|timm)(?:\.[\w.]+)?)`")
    targets = {target for path in sources for target in role.findall(path.read_text("utf-8"))}
    assert targets - links.keys() == set()
    for target in links:
        pkgutil.resolve_name(target)  # raises if a release has removed the name
