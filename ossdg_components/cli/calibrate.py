"""Set a run's threshold from your own images, and save the result as a new run."""

import os
from itertools import chain, count
from pathlib import Path
from typing import Any

from ..training import load_run
from ..training.runs.calibration import calibrate_run
from ..training.runs.saving import check_output_directory
from .arguments import REPEATABLE, add_list_root_argument, add_loading_arguments


def add_arguments(parser: Any, arguments: list[str]) -> None:
    add_loading_arguments(parser)
    add = parser.add_argument
    add("dir", help="class directories, a list file, or one directory of known images")
    add(
        "--acceptance",
        type=float,
        metavar="FRACTION",
        help="the fraction of known images to accept; by default 0.95 or, if some images are "
        "unknown, the fraction with the best h-score",
    )
    add(
        "--unknown",
        metavar="NAME",
        help="the classes that count as unknown; by default all that the run does not know",
        **REPEATABLE,
    )
    add(
        "--out",
        metavar="RUN",
        help="a new directory for the calibrated run; by default RUN-calibrated",
    )
    add_list_root_argument(parser)


def run_command(
    run: str,
    dir: str,
    acceptance: float | None = None,
    unknown: list[str] | None = None,
    out: str | None = None,
    list_root: str | None = None,
    **loading_options: Any,
) -> None:
    output_directory = Path(out).expanduser() if out else _find_unused_directory(run)
    check_output_directory(output_directory)
    loaded_run = load_run(run, **loading_options)
    print(calibrate_run(loaded_run, dir, acceptance, unknown, list_root))
    loaded_run.save(output_directory)
    print(f"Saved the calibrated run in {output_directory}. {run} is unchanged.")


def _find_unused_directory(run: str) -> Path:
    path = Path(run).expanduser()
    path = path.resolve() if path.name in ("", "..") else path
    suffixes = chain([""], (f"-{number}" for number in count(2)))
    candidates = (Path(f"{path}-calibrated{suffix}") for suffix in suffixes)
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))
