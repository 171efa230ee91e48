"""Print each image's path, label and score as CSV or JSON lines."""

import csv
import json
import math
import os
import sys
from collections.abc import Iterable
from typing import Any

from .._checks import check_count
from ..training import Classification, load_run
from .arguments import add_list_root_argument, add_loading_arguments

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def add_arguments(parser: Any, arguments: list[str]) -> None:
    add_loading_arguments(parser)
    add = parser.add_argument
    add("paths", nargs="+", help="images, directories or list files")
    add("--top", type=int, metavar="N", help="also print the N most probable known classes")
    add("--json", dest="as_json", action="store_true", help="print JSON lines instead of CSV")
    add_list_root_argument(parser)


def run_command(
    run: str,
    paths: list[str],
    top: int | None = None,
    as_json: bool = False,
    list_root: str | None = None,
    **loading_options: Any,
) -> int:
    if top is not None:
        check_count("top", top)
    loaded_run, unreadable_paths = load_run(run, **loading_options), []
    top_count = min(top or 0, len(loaded_run.class_names))

    def report_error(path: str, error: ValueError) -> None:
        unreadable_paths.append(path)
        print(f"ossdg: {error}", file=sys.stderr)

    rows = loaded_run.classify_files(*paths, on_error=report_error, list_root=list_root)
    (_print_json_lines if as_json else _print_csv)(rows, top_count)
    return 1 if unreadable_paths else 0


def _print_csv(rows: Iterable[tuple[str, Classification]], top_count: int) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    ranks = range(1, top_count + 1)
    top_columns = [f"{column}_{rank}" for rank in ranks for column in ("class", "probability")]
    writer.writerow(("path", "label", "score", *top_columns))
    for path, result in rows:
        safe_path = os.path.join(".", path) if path.startswith(_FORMULA_PREFIXES) else path
        cells = [safe_path, _format_label(result.label), f"{result.score:.6f}"]
        for name, probability in result.get_top_classes(top_count):
            cells += _format_label(name), f"{probability:.6f}"
        writer.writerow(cells)


def _print_json_lines(rows: Iterable[tuple[str, Classification]], top_count: int) -> None:
    for path, result in rows:
        record: dict[str, Any] = {
            "path": path,
            "label": result.label,
            "score": _replace_non_finite(result.score),
            "nearest_class": result.nearest_class,
        }
        if top_count:
            record["top"] = [
                {"class": name, "probability": _replace_non_finite(probability)}
                for name, probability in result.get_top_classes(top_count)
            ]
        print(json.dumps(record))


def _replace_non_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _format_label(name: str | None) -> str:
    """An apostrophe marks a class that would be read as a rejection or a spreadsheet formula."""
    if name is None:
        return "unknown"
    needs_escape = name.casefold() == "unknown" or name.startswith((*_FORMULA_PREFIXES, "'"))
    return f"'{name}" if needs_escape else name
