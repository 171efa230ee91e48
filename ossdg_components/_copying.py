"""Deep copies of modules that share nothing with the original."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def copy_module[ModuleT: nn.Module](module: ModuleT, *, share_parameters: bool = False) -> ModuleT:
    """Return a deep copy that never runs the original.

    Unlike ``copy.deepcopy``, it detaches stored activations, and rebinds closures over the module,
    such as ``module.forward = torch.compile(module.forward)``, to the copy.

    Raises:
        ValueError: an instance ``forward`` refers to the original and cannot be rebound.
    """
    memo: dict[int, Any] = {}
    if share_parameters:
        memo = {id(each): each for each in module.parameters() if not nn.parameter.is_lazy(each)}
    with _DetachActivations():
        module_copy = copy.deepcopy(module, memo)
    # The entry under id(memo) is deepcopy's list of the original objects.
    for copied in [value for key, value in memo.items() if key != id(memo)]:
        _rebind_members(copied, memo)
    original_ids = {id(each) for each in module.modules()}
    for name, submodule in module_copy.named_modules():
        if _references_any(vars(submodule).get("forward"), original_ids):
            raise ValueError(
                f"{type(module).__name__} cannot be copied: {name or 'model'}.forward was replaced "
                "by a callable that would still run the original. Replace it after this call."
            )
    return module_copy


class _DetachActivations(TorchFunctionMode):
    """Lets ``deepcopy`` copy non-leaf tensors, in any container."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _rebind_members(copied: Any, memo: dict[int, Any]) -> None:
    """Rebind the callables in one copied container or object, in place."""
    table = copied if isinstance(copied, dict | list) else getattr(copied, "__dict__", None)
    if isinstance(table, dict | list):
        for key, member in list(table.items() if isinstance(table, dict) else enumerate(table)):
            if isinstance(member, FunctionType | MethodType | partial):
                table[key] = _rebind(member, memo)


def _rebind(value: Any, memo: dict[int, Any]) -> Any:
    """Return ``value`` with copied objects replaced by their copies, or itself if it has none."""
    if id(value) in memo and not isinstance(value, partial):
        return memo[id(value)]
    if isinstance(value, FunctionType):
        memo[id(value)] = value  # ends the recursion for a function that refers to itself
        memo[id(value)] = _rebind_function(value, memo)
        return memo[id(value)]
    if isinstance(value, MethodType):
        parts = _rebind_all((value.__func__, value.__self__), memo)
        return MethodType(*parts) if parts else value
    if isinstance(value, partial):
        parts = _rebind_all((value.func, value.args, value.keywords), memo)
        return partial(parts[0], *parts[1], **parts[2]) if parts else value
    if type(value) is tuple:
        return tuple(_rebind_all(value, memo)) or value
    return value


def _rebind_all(values: Iterable[Any], memo: dict[int, Any]) -> list[Any]:
    """Return the rebound values, or an empty list if none changed."""
    pairs = [(value, _rebind(value, memo)) for value in values]
    return [new for _, new in pairs] if any(old is not new for old, new in pairs) else []


def _rebind_function(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    cells = function.__closure__ or ()
    parts = _rebind_all((function.__defaults__, *map(_read_cell, cells)), memo)
    if not parts:
        return function
    closure = tuple(
        cell if content is _read_cell(cell) else CellType(content)
        for cell, content in zip(cells, parts[1:], strict=True)
    )
    rebound = FunctionType(function.__code__, function.__globals__, None, parts[0], closure)
    rebound.__kwdefaults__ = function.__kwdefaults__
    vars(rebound).update({name: _rebind(each, memo) for name, each in vars(function).items()})
    return rebound


def _read_cell(cell: CellType) -> Any:
    with suppress(ValueError):  # the variable is unassigned
        return cell.cell_contents
    return None


def _references_any(start: Any, module_ids: set[int]) -> bool:
    """Return whether one of the modules is reachable from ``start`` without crossing a module."""
    pending, visited = [start], set()
    while pending:
        value = pending.pop()
        if id(value) in module_ids:
            return True
        if id(value) not in visited:
            visited.add(id(value))
            pending.extend(_list_references(value))
    return False


def _list_references(value: Any) -> Iterable[Any]:
    if isinstance(value, nn.Module | Tensor | type | ModuleType):
        return ()
    if isinstance(value, FunctionType):
        # The globals of torch's wrappers lead to the compiler's caches, which hold every model.
        is_torch = value.__globals__.get("__name__", "").partition(".")[0] == "torch"
        return (
            *map(_read_cell, value.__closure__ or ()),
            value.__defaults__,
            value.__kwdefaults__,
            *(() if is_torch else map(value.__globals__.get, value.__code__.co_names)),
        )
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set):
        return value
    return getattr(value, "__dict__", {}).values()
