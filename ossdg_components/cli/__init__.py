"""The ``ossdg`` command."""

import argparse
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tqdm import tqdm

from .. import __version__
from .._extras import MissingExtraError, require_extra
from . import benchmark, calibrate, demo, evaluate, export, methods, predict, sites, suite, train

_COMMANDS: dict[str, Any] = {
    module.__name__.rpartition(".")[2]: module
    for module in (
        demo,
        train,
        evaluate,
        predict,
        calibrate,
        export,
        benchmark,
        suite,
        methods,
        sites,
    )
}
"""Each module has ``add_arguments(parser, arguments)`` and ``run_command(**values)``."""


def parse_command(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Return the command's name and the values that were given for it."""
    root = argparse.ArgumentParser("ossdg", description="Train and use open-set image classifiers.")
    root.add_argument("--version", action="version", version=f"ossdg {__version__}")
    subcommands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        subcommands.add_parser(name, help=module.__doc__)
    name = root.parse_args(arguments[:1]).command
    with require_extra():
        from jsonargparse import ArgumentParser, DefaultHelpFormatter

    class HelpFormatter(DefaultHelpFormatter):
        def _get_help_string(self, action: argparse.Action) -> str:
            """Omit "default: null" where the help text describes the real default."""
            text: str = super()._get_help_string(action)
            if action.default is None and "by default" in text.lower():
                return re.sub(r" \(default: %\(default\)s\)|, default: %\(default\)s", "", text)
            return text

    parser = ArgumentParser(
        prog=f"ossdg {name}", description=_COMMANDS[name].__doc__, formatter_class=HelpFormatter
    )
    remaining = list(arguments[1:])
    _COMMANDS[name].add_arguments(parser, remaining)
    return name, parser.parse_args(remaining, defaults=False).as_dict()


def _print_warning(message: Warning | str, *location: Any, **options: Any) -> None:
    """Replace ``warnings.showwarning``. tqdm clears any progress bar before it writes."""
    tqdm.write(f"ossdg: warning: {' '.join(str(message).splitlines())}", sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # every file name must be printable
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        with warnings.catch_warnings():  # restores the caller's handler
            warnings.showwarning = _print_warning
            name, values = parse_command(sys.argv[1:] if arguments is None else arguments)
            exit_status: int = _COMMANDS[name].run_command(**values) or 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("\nInterrupted. To resume training, repeat the command.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as after `| head`; 141 is the shell's status for SIGPIPE
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, FloatingPointError, MissingExtraError) as error:
        print(f"ossdg: {error}", file=sys.stderr)
        return 1
    return exit_status
