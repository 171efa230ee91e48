"""List the built-in methods, with their presets and a summary of each."""

from typing import Any

from ..methods.registry import list_methods


def add_arguments(parser: Any, arguments: list[str]) -> None:
    """The command has no arguments."""


def run_command() -> None:
    print(f"{'method':19}{'setting':16}{'presets (* default)':29}summary")
    for name, spec in list_methods().items():
        setting = "adaptation" if spec.method_class.needs_target else "generalization"
        presets = [
            preset + "*" * (preset == spec.default_preset) for preset in spec.method_class.presets
        ]
        print(f"{name:19}{setting:16}{' '.join(presets):29}{spec.summary}")
