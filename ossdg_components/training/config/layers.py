"""Layers of settings: reading them from files, and merging them."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, is_dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from ..._extras import require_extra
from ...methods.registry import list_option_classes
from ..runs.files import MANIFEST_FILE

type Layer = dict[str, Any]
"""Settings by dotted name."""

# A layer that changes the key discards what earlier layers chose for its dependent settings.
_DEPENDENT_SETTINGS = {
    "steps": ("min_epochs",),
    "epochs": ("steps", "min_epochs"),
    "score": ("threshold",),
    "lr_drops": ("lr_decay",),
}


def flatten(values: Mapping[str, Any], sections: Collection[str] | None = None) -> Layer:
    """Turn nested ``sections``, by default all mappings, into dotted names."""
    layer: Layer = {}
    for name, value in values.items():
        if is_dataclass(value) and not isinstance(value, type):
            value = asdict(value)
        if isinstance(value, Mapping) and (sections is None or name in sections):
            layer |= {f"{name}.{key}": item for key, item in flatten(value, ()).items()}
        elif sections and name in sections:
            if value is not None:  # None is an empty YAML section
                raise ValueError(f"{name} must hold named options, got {value!r}")
        else:
            layer[str(name)] = fspath(value) if isinstance(value, PathLike) else value
    return layer


def merge_layers(layers: Iterable[Layer]) -> Layer:
    """Later layers win."""
    merged: Layer = {}
    for layer in layers:
        for name in _DEPENDENT_SETTINGS.keys() & layer.keys():
            if name != "score" or layer[name] != merged.get(name, "entropy"):
                for dependent_name in _DEPENDENT_SETTINGS[name]:
                    merged.pop(dependent_name, None)
        merged |= layer
    return merged


def describe_setting_changes(
    saved: Mapping[str, Any], current: Mapping[str, Any], ignored: Collection[str] = ()
) -> list[str]:
    """Describe how two records differ. A setting that only one of them has is no difference."""
    before, after = (flatten(json.loads(json.dumps(record))) for record in (saved, current))
    return [
        f"{name} was {before[name]!r}, now {after[name]!r}"
        for name in sorted(before.keys() & after.keys() - set(ignored))
        if before[name] != after[name]
    ]


def read_config(file: str | PathLike[str], options_section: str | None) -> dict[str, Any]:
    """Read a YAML or JSON file of settings, or the settings of a saved run."""
    with require_extra():
        import yaml

    class UniqueKeyLoader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            names = [key.value for key, _ in node.value]
            if duplicates := [name for name in names if names.count(name) > 1]:
                raise yaml.YAMLError(f"{duplicates[0]} is set twice")
            return super().construct_mapping(node, deep)

    path = Path(file).expanduser()
    try:
        with (path / MANIFEST_FILE if path.is_dir() else path).open("rb") as stream:
            values = yaml.load(stream, UniqueKeyLoader)
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"Cannot read the settings in {file}: {error}") from None
    if not isinstance(values, dict | None):
        raise ValueError(f"{file} must hold lines of the form 'name: value', got {values!r:.80}")
    if values and {"format_version", "settings"} <= values.keys():
        other_sections = list_option_classes().keys() - {options_section}
        return {k: v for k, v in values["settings"].items() if k not in other_sections}
    return values or {}
