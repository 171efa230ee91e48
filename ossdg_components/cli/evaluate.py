"""Print a run's metrics on labelled images."""

import json
from typing import Any

from ..data import read_labelled
from ..training import evaluate, load_run, write_report
from ..training.reports.page import check_report_path
from .arguments import REPEATABLE, add_list_root_argument, add_loading_arguments


def add_arguments(parser: Any, arguments: list[str]) -> None:
    add_loading_arguments(parser)
    add = parser.add_argument
    add("dirs", nargs="+", help="labelled images: a directory or a list file for each domain")
    add(
        "--unknown",
        metavar="NAME",
        help="the classes that count as unknown; by default all that the run does not know",
        **REPEATABLE,
    )
    add(
        "--json",
        dest="as_json",
        action="store_true",
        help="print one JSON object for each domain, with the metrics as fractions",
    )
    add("--report", metavar="FILE", help="also write an HTML report to FILE")
    add("--gallery", action="store_true", help="show the worst mistakes' images in the report")
    add_list_root_argument(parser)


def run_command(
    run: str,
    dirs: list[str],
    unknown: list[str] | None = None,
    as_json: bool = False,
    report: str | None = None,
    gallery: bool = False,
    list_root: str | None = None,
    **loading_options: Any,
) -> None:
    if gallery and not report:
        raise ValueError("--gallery needs --report FILE")
    if report:
        check_report_path(report)
    loaded_run, results = load_run(run, **loading_options), []
    for name, images in [(path, read_labelled(path, list_root=list_root)) for path in dirs]:
        results.append(result := evaluate(loaded_run, images, unknown=unknown, name=name))
        print(json.dumps({"dir": name, **result.summary()}) if as_json else result, flush=True)
    if report:
        write_report(report, loaded_run, results, gallery=gallery)
