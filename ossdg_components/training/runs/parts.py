"""Describing a predictor's modules as JSON, and building them again without importing code."""

import json
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor, nn

import ossdg_components

from ... import methods
from ..._modules import copy_module
from ..._torch_compat import get_child_table
from ..config.settings import CUSTOM_PREFIX

type Description = dict[str, Any]
"""``name`` is a public class of torch.nn or of this package, or ``custom:`` and a class name."""
type CustomPart = type[nn.Module] | nn.Module

_NAMESPACES = {"torch.nn": nn, "ossdg": ossdg_components, "ossdg.methods": methods}
_PLACEMENT_ARGUMENTS = ("device", "dtype")
_MISSING = object()


def describe_part(module: nn.Module) -> Description:
    """Return a module's name and constructor arguments, which are None if they are unknown."""
    if type(module) is nn.Sequential:
        # named_children would omit the second use of a module, such as a reused activation.
        keys = get_child_table(module)
        children = {key: describe_part(child) for key, child in zip(keys, module, strict=True)}
        return {"name": "torch.nn.Sequential", "children": children}
    return describe_with_arguments(module, _infer_arguments(module))


def describe_with_arguments(module: nn.Module, arguments: dict[str, Any] | None) -> Description:
    class_name = type(module).__name__
    name = CUSTOM_PREFIX + class_name
    for prefix, namespace in _NAMESPACES.items():
        if arguments is not None and getattr(namespace, class_name, None) is type(module):
            name = f"{prefix}.{class_name}"
    return {"name": name, "arguments": arguments}


def build_part(description: Description, custom_parts: list[CustomPart]) -> nn.Module:
    """Build a described module, whose weights remain to be loaded."""
    name, arguments = description["name"], description.get("arguments")
    if name == "torch.nn.Sequential":
        sequence = nn.Sequential()
        for key, child in description["children"].items():
            sequence.add_module(key, build_part(child, custom_parts))
        return sequence
    if name.startswith(CUSTOM_PREFIX):
        return build_custom_part(name, arguments, custom_parts)
    prefix, _, class_name = name.rpartition(".")
    module_class = getattr(_NAMESPACES.get(prefix), class_name, None)
    if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
        raise ValueError(f"this release has no part {name!r}. Upgrade ossdg_components")
    return module_class(**arguments or {})


def build_custom_part(
    name: str, arguments: dict[str, Any] | None, custom_parts: list[CustomPart]
) -> nn.Module:
    """Build the user's class ``name`` from the classes and instances that the caller passed.

    Instances of one class are used in order, and the last one serves any further parts.
    """
    class_name = name.removeprefix(CUSTOM_PREFIX)
    for part in custom_parts:
        if isinstance(part, type) and part.__name__ == class_name and arguments is not None:
            return part(**arguments)
    instances = [
        part
        for part in custom_parts
        if isinstance(part, nn.Module)
        if type(part).__name__ == class_name
    ]
    if len(instances) > 1:
        custom_parts.remove(instances[0])
    if instances:
        return copy_module(instances[0]).cpu()
    example = class_name if arguments is not None else f"{class_name}(...)"
    raise ValueError(
        f"its predictor contains your class {class_name}, and a run never imports code. "
        f"Load it with load_run(directory, parts=[{example}])"
    )


def _infer_arguments(module: nn.Module) -> dict[str, Any] | None:
    """Read each constructor argument from the attribute of its name, and verify the result."""
    arguments: dict[str, Any] = {}
    for name, parameter in signature(type(module)).parameters.items():
        if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            continue
        value = getattr(module, name, _MISSING)
        if isinstance(parameter.default, bool) and isinstance(value, Tensor | None):
            value = value is not None  # as the argument bias, whose attribute is the parameter
        if value is not _MISSING:
            arguments[name] = value
        elif name not in _PLACEMENT_ARGUMENTS and not hasattr(module, "get_arguments"):
            return None  # the default could differ from the value that was passed
    if hasattr(module, "get_arguments"):
        arguments = module.get_arguments() or arguments  # type: ignore[operator]
    try:
        arguments = dict(json.loads(json.dumps(arguments)))
        with torch.random.fork_rng(devices=[]):
            rebuilt = type(module)(**arguments)
        rebuilt.load_state_dict(module.state_dict())
    except TypeError, ValueError, RuntimeError:
        return None
    return arguments
