"""Resolving a method, a preset, files and single values into settings."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from difflib import get_close_matches
from os import PathLike
from typing import Any, get_args, get_type_hints

from torch import nn

from ..._checks import check_choice
from ..._extras import require_extra
from ...data.directories import StrPath
from ...methods.registry import MethodFactory, MethodSpec, find_method, list_option_classes
from .layers import Layer, flatten, merge_layers, read_config
from .settings import CUSTOM_PREFIX, Settings, get_settings_class

type ConfigFiles = StrPath | Sequence[StrPath] | None


def make_settings(
    method: str | MethodFactory | MethodSpec,
    preset: str | None = None,
    *,
    protocol: str | None = None,
    config: ConfigFiles = None,
    **overrides: Any,
) -> Settings:
    """Return the :class:`Settings` that :func:`train` would use for these arguments.

    Values come from the preset, the method's variant, ``config`` and ``overrides``, in that order.
    Later ones override earlier ones.

    Args:
        method: a name, ``"module:Class"``, a :class:`~ossdg_components.methods.Method` subclass,
            or a function that constructs one.
        preset: one of the method's presets, which ``ossdg methods`` lists with each default.
        protocol: the name of a benchmark, to apply the values that the paper uses for it.
        config: one or more YAML or JSON files of settings, or saved runs.
        overrides: fields of :class:`Settings`. The method's options go under its name, as in
            ``shrink={"weight": 3}``.

    Raises:
        ValueError: a setting is misspelt, empty or has a wrong value. The message names it.

    Example:
        >>> settings = make_settings("erm", "paper", erm={"label_smoothing": 0.1})
        >>> settings.erm.label_smoothing, settings.epochs
        (0.1, 50)
    """
    spec = find_method(method)
    method_class, section = spec.method_class, spec.options_section
    preset = preset or spec.default_preset
    check_choice("preset", preset, method_class.presets)
    sections = {*list_option_classes(), *spec.option_sections}

    files = [config] if isinstance(config, str | PathLike) else config or ()
    overrides = {name: _record_object(value) for name, value in overrides.items()}
    user_values = [*(read_config(file, section) for file in files), overrides]
    user_layers = [flatten(values, sections) for values in user_values]
    user_sections = {name.partition(".")[0] for layer in user_layers for name in layer}
    if other_sections := sorted(user_sections & sections - {section}):
        raise ValueError(
            f"The {other_sections[0]} settings have no effect on the method {spec.name}"
        )

    protocol_preset = method_class.protocol_presets.get((preset, protocol or ""), {})
    method_values = (method_class.presets[preset], protocol_preset, spec.overrides)
    method_layers = [_flatten_method_values(values, spec) for values in method_values]
    preliminary = merge_layers([asdict(Settings()), *method_layers, *user_layers])
    method_layers.append(_flatten_method_values(method_class.adjust_preset(preliminary), spec))
    return _parse_settings(merge_layers([*method_layers, *user_layers]), spec)


def get_options(settings: Settings, spec: MethodSpec) -> Any:
    """Return the method's options, or None if it has none."""
    return getattr(settings, spec.options_section) if spec.options_section else None


def _record_object(value: Any) -> Any:
    if isinstance(value, nn.Module):
        return f"{CUSTOM_PREFIX}{type(value).__name__}"
    return value


def _flatten_method_values(values: Mapping[str, Any], spec: MethodSpec) -> Layer:
    """An inherited preset names an ancestor's section, which becomes the method's own."""
    layer: Layer = {}
    for name, value in flatten(values, spec.option_sections).items():
        section, dot, option = name.partition(".")
        if not (dot and section in spec.option_sections):
            layer[name] = value
        elif spec.options_section and option in _list_field_names(spec.method_class.Options):
            layer[f"{spec.options_section}.{option}"] = value
        elif section == spec.options_section:
            layer[name] = value  # reported as misspelt
    return layer


def _list_field_names(dataclass_type: type) -> list[str]:
    return [field.name for field in fields(dataclass_type)]


def _parse_settings(layer: Layer, spec: MethodSpec) -> Settings:
    classes: dict[str, type] = {"": Settings}
    if spec.options_section:
        classes[f"{spec.options_section}."] = spec.method_class.Options
    types = {
        prefix + name: annotation
        for prefix, cls in classes.items()
        for name, annotation in get_type_hints(cls).items()
    }
    for name, value in layer.items():
        if name not in types:
            matches = get_close_matches(name, types, 1)
            matches = matches or [other for other in types if other.endswith(f".{name}")]
            hint = f"Did you mean {matches[0]!r}?" if matches else f"There are {', '.join(types)}."
            raise ValueError(f"There is no setting {name!r}. {hint}")
        if value == "" or (value is None and type(None) not in get_args(types[name])):
            raise ValueError(f"The setting {name!r} is empty. Give it a value, or remove it.")
    values = _convert_types(layer, types)
    options = {
        prefix.rstrip("."): cls(
            **{k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}
        )
        for prefix, cls in classes.items()
        if prefix
    }
    common = {name: value for name, value in values.items() if "." not in name}
    return get_settings_class({k: type(v) for k, v in options.items()})(**common, **options)


def _convert_types(layer: Layer, types: Mapping[str, Any]) -> Layer:
    """Check each value against its annotation, and convert strings and lists to that type."""
    with require_extra():
        from jsonargparse import ArgumentError, ArgumentParser

    parser = ArgumentParser(exit_on_error=False)
    for name in layer:
        parser.add_argument(f"--{name}", type=types[name])
    try:
        namespace = parser.instantiate(parser.parse_object(dict(layer), defaults=False))
    except ArgumentError as error:
        raise ValueError(str(error)) from None
    return {name: namespace.get(name) for name in layer}
