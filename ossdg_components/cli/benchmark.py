"""Run a benchmark's protocol, and print its table."""

from collections.abc import Sequence
from typing import Any

from ..data import PROTOCOLS
from ..methods.registry import find_method
from ..training import benchmark, format_table
from .arguments import REPEATABLE, add_setting_arguments, peek_at_flags

_DEFAULT_METHODS = ("debug",)


def add_arguments(parser: Any, arguments: list[str]) -> None:
    add = parser.add_argument
    add("protocol", choices=list(PROTOCOLS), metavar="PROTOCOL", help=", ".join(PROTOCOLS))
    add("--root", required=True, metavar="DIR", help="the directory that holds the data set")
    add("--method", metavar="METHOD", help="names or module:Class; debug by default", **REPEATABLE)
    add("--seeds", metavar="N", help="0 by default", **REPEATABLE)
    add("--sources", metavar="DOMAIN", help="all by default", **REPEATABLE)
    add(
        "--leave_one_out",
        nargs="*",
        action="extend",
        metavar="DOMAIN",
        help="test on each of these domains, by default all, after training on the others",
    )
    add("--closed_set", action="store_true", help="make every class known")
    add("--sweep", metavar="NAME=A,B", help="run with each value of a setting", **REPEATABLE)
    add("--out", metavar="DIR", help="where the runs go; runs by default")
    specs = [find_method(name) for name in peek_at_flags(arguments).method or _DEFAULT_METHODS]
    add_setting_arguments(parser, arguments, specs, "quick", skip={"seed"})


def run_command(
    protocol: str,
    root: str,
    method: Sequence[str] = _DEFAULT_METHODS,
    seeds: Sequence[str] = ("0",),
    sweep: Sequence[str] = (),
    leave_one_out: list[str] | None = None,
    **options: Any,
) -> None:
    sections = {name: find_method(name).options_section for name in method}
    swept_values, rows = dict(map(_parse_sweep, sweep)), []
    for name, section in sections.items():
        # Each method gets its own options alone.
        other_sections = set(sections.values()) - {section}
        rows += benchmark(
            protocol,
            root,
            name,
            seeds=[int(seed) for seed in seeds],
            leave_one_out=leave_one_out or leave_one_out is not None,
            sweep={
                k: v for k, v in swept_values.items() if k.partition(".")[0] not in other_sections
            },
            **{key: value for key, value in options.items() if key not in other_sections},
        )
    if rows:
        print(format_table(rows))


def _parse_sweep(text: str) -> tuple[str, list[Any]]:
    import yaml

    name, _, values = text.partition("=")
    try:
        return name, yaml.safe_load(f"[{values}]")
    except yaml.YAMLError:
        raise ValueError(f"sweep must have the form NAME=A,B,C, got {text!r}") from None
