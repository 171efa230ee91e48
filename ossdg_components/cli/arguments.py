"""Arguments that several commands share."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, get_args

from ..methods.registry import MethodSpec
from ..training import Settings, make_settings
from ..training.config.layers import flatten
from ..training.config.settings import Precision

REPEATABLE: dict[str, Any] = {"nargs": "+", "action": "extend"}
"""A flag that takes several values, and adds to them when it is repeated."""


def add_list_root_argument(parser: Any) -> None:
    parser.add_argument(
        "--list_root",
        metavar="DIR",
        help="the directory that the paths in a list file are relative to",
    )


def add_loading_arguments(parser: Any) -> None:
    """Add the run's directory and the options of ``load_run``."""
    parser.add_argument("run", help="the directory of a saved run")
    parser.add_argument(
        "--device",
        help="the torch device, such as cpu or cuda:1; by default a CUDA GPU if there is one",
    )
    parser.add_argument(
        "--precision",
        choices=get_args(Precision),
        help="the precision of the encoder; by default auto, which is bfloat16 where supported",
    )
    parser.add_argument(
        "--workers",
        type=int,
        help="the number of threads that load images; by default one for each core",
    )


def peek_at_flags(arguments: Sequence[str]) -> argparse.Namespace:
    """Read the flags that decide which other flags exist, and what their defaults are."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--preset")
    parser.add_argument("--config", action="append")
    parser.add_argument("--method", **REPEATABLE)
    return parser.parse_known_args(arguments)[0]


def add_setting_arguments(
    parser: Any,
    arguments: Sequence[str],
    specs: Sequence[MethodSpec],
    default_preset: str,
    skip: set[str] | None = None,
) -> None:
    """Add a flag for each setting and for each option of ``specs``. Help uses the first."""
    presets = ", ".join(specs[0].method_class.presets)
    parser.add_argument(
        "--preset", help=f"the initial settings, one of {presets}; by default {default_preset}"
    )
    parser.add_argument(
        "--config", action="append", metavar="FILE", help="a YAML file of settings, or a saved run"
    )
    parser.add_class_arguments(Settings, skip=skip)
    sections = {spec.options_section: spec.method_class.Options for spec in specs}
    for section, options_class in sections.items():
        if section:
            parser.add_class_arguments(options_class, section, instantiate=False)
    if (flags := peek_at_flags(arguments)).help:
        settings = make_settings(specs[0], flags.preset or default_preset, config=flags.config)
        defaults = flatten(asdict(settings))
        parser.set_defaults({k: v for k, v in defaults.items() if k not in (skip or ())})
