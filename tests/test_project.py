"""The reference's completeness, and the direction of imports."""

import ast
import importlib
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LEVELS = {"__main__": 4, "cli": 3, "training": 2, "methods": 1, "data": 1}


@pytest.mark.parametrize("package", ["", ".methods", ".data", ".training"])
def test_reference_lists_every_public_name(package):
    text = "".join(page.read_text("utf-8") for page in (ROOT / "docs" / "reference").iterdir())
    names = importlib.import_module(f"ossdg_components{package}").__all__
    assert [name for name in names if not re.search(rf"(:: |`){name}\b", text)] == []


def test_imports_point_one_way():
    violations = []
    for file in (ROOT / "ossdg_components").rglob("*.py"):
        parts = file.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                name = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                imported = [*name.split("."), ""][1]
                if imported != parts[1] and LEVELS.get(imported, -1) >= LEVELS.get(parts[1], 0):
                    violations.append((file.name, name))
    assert violations == []


def test_training_package_names_no_method():
    files = (ROOT / "ossdg_components" / "training").rglob("*.*")
    sources = [file for file in files if file.suffix in (".py", ".j2")]
    matches = [f.name for f in sources if re.search(r"\b(debug|kase)", f.read_text("utf-8"), re.I)]
    assert matches == ["published.py"]
