"""Train on labelled images. Repeating the command resumes an interrupted run."""

import re
from typing import Any

from ..methods.registry import find_method, list_methods
from ..training import Run, train
from .arguments import REPEATABLE, add_list_root_argument, add_setting_arguments

_IMPORT_PATH = re.compile(r"[^-].*:[A-Za-z_][\w.]*(:[\w-]+)?")
_FLAGS_WITHOUT_VALUE = ("--report", "--help", "-h")


def add_arguments(parser: Any, arguments: list[str]) -> None:
    add = parser.add_argument
    add(
        "method", metavar="METHOD", help="a name from `ossdg methods`, or module:Class for your own"
    )
    add(
        "--source",
        required=True,
        metavar="DIR",
        help="labelled training images: a directory or a list file for each domain",
        **REPEATABLE,
    )
    add("--out", required=True, metavar="RUN", help="a new directory for the run")
    add("--known", metavar="NAME", help="the classes to learn; by default all", **REPEATABLE)
    add(
        "--target",
        metavar="DIR",
        help="unlabelled images of the target domain, for a method that adapts to it",
        **REPEATABLE,
    )
    add(
        "--report",
        action="store_true",
        help="also write report.html, which shows some training images",
    )
    add_list_root_argument(parser)
    spec = find_method(_move_method_to_front(arguments) or "probe")
    add_setting_arguments(parser, arguments, [spec], spec.default_preset)


def run_command(method: str, source: list[str], out: str, **options: Any) -> None:
    if run := train(method, source, out, **options):
        print(f"Saved {out}. {_describe_expectations(run)}")


def _move_method_to_front(arguments: list[str]) -> str | None:
    """Find the method among the flags, where a flag with several values would consume it."""
    for index, argument in enumerate(arguments):
        previous = arguments[index - 1] if index else "--help"
        is_value = previous.startswith("-") and "=" not in previous
        is_method = argument in list_methods() or _IMPORT_PATH.fullmatch(argument)
        if (not index and not argument.startswith("-")) or (
            is_method and (not is_value or previous in _FLAGS_WITHOUT_VALUE)
        ):
            arguments.insert(0, arguments.pop(index))
            return argument
    return None


def _describe_expectations(run: Run) -> str:
    history = run.history
    *_, kept = (item for item in history["validations"] if item["step"] == history["kept_step"])
    estimates = {
        "accuracy on held-out images, before rejection": kept["accuracy"],
        "held-out images rejected as unknown": history["calibration"].get("known_rejected"),
        "images of a left-out class rejected": history["calibration"].get("unknown_caught"),
    }
    lines = [f"{value:8.1%}  {name}" for name, value in estimates.items() if value is not None]
    return "\n".join(["Estimates from the source alone; a new domain is harder:", *lines])
