"""Measure a method's decision on many data sets and class splits, from cached features."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from .._files import check_replaceable, write_text
from ..methods.registry import find_method
from ..training.benchmarking.suite import Naming, run_suite
from ..training.benchmarking.suite_tables import format_suite_details, format_suite_tables
from ..training.benchmarking.suite_tasks import GROUP_TITLES
from .arguments import REPEATABLE, add_setting_arguments, peek_at_flags

_RESULTS_FILE = "suite.json"
_RESULTS_KEY = "ossdg_suite"
_TABLE_FILES = tuple(format_suite_tables({"": []}))


def add_arguments(parser: Any, arguments: list[str]) -> None:
    add = parser.add_argument
    add("--root", required=True, metavar="DIR", help="holds any of PACS/, office31/ and field/")
    add("--method", metavar="METHOD", help="a name or module:Class; probe by default")
    add("--seeds", metavar="N", help="100 101 102 by default", **REPEATABLE)
    add("--images_per_class", type=int, metavar="N", help="use a fixed sample; all by default")
    add("--naming", choices=get_args(Naming), help="the class names that the method gets")
    add("--groups", choices=list(GROUP_TITLES), help="only these tests", **REPEATABLE)
    add("--label", metavar="TEXT", help="the name of the result's row; by default the method's")
    add("--out", metavar="DIR", help="add the row to the tables in this directory")
    spec = find_method((peek_at_flags(arguments).method or ["probe"])[-1])
    add_setting_arguments(parser, arguments, [spec], spec.default_preset, skip={"seed"})


def run_command(
    root: str,
    method: str = "probe",
    seeds: Sequence[str] | None = None,
    label: str | None = None,
    out: str | None = None,
    **options: Any,
) -> None:
    directory = Path(out).expanduser() if out else None
    if directory:
        _check_directory(directory)
    if seeds:
        options["seeds"] = [int(seed) for seed in seeds]
    rows = run_suite(root, method, **options)
    results = (_read_results(directory / _RESULTS_FILE) if directory else None) or {}
    results[label or method] = rows
    tables = format_suite_tables(results)
    if directory:
        write_text(directory / _RESULTS_FILE, json.dumps({_RESULTS_KEY: results}) + "\n")
        for name, table in tables.items():
            write_text(directory / name, table + "\n")
    print(format_suite_details(rows), tables["suite.md"], sep="\n\n")


def _read_results(path: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads(path.read_bytes())[_RESULTS_KEY])
    except OSError, ValueError, KeyError, TypeError:
        return None


def _check_directory(directory: Path) -> None:
    """The tables are replaced only beside the results from which they were written."""
    has_results = _read_results(directory / _RESULTS_FILE) is not None
    for name in (_RESULTS_FILE, *_TABLE_FILES):
        check_replaceable(directory / name, "a suite's output", lambda _: has_results)
