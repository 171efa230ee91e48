"""Which tensors each tensor of a forward pass was computed from."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._torch_compat import tree_leaves

_CONCATENATIONS = (torch.cat, torch.concat, torch.concatenate)
# These read only the dtype, device or shape of their other argument.
_CONVERSIONS = (Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as, Tensor.reshape_as)


@dataclass(eq=False)
class Node:
    """One value of one tensor. An in-place operation gives the tensor a new node."""

    parents: Sequence[Node] = field(default=(), repr=False)
    depends_on_images: bool = False
    first_layers: frozenset[str] = frozenset()
    """The names of the weighted layers through which the images first passed on the way here."""


def collect_ancestors(nodes: Iterable[Node]) -> set[Node]:
    """Return the nodes, and all those that they were computed from."""
    ancestors, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in ancestors:
            ancestors.add(node)
            pending.extend(node.parents)
    return ancestors


class DataFlow(TorchFunctionMode):
    """Records every torch function that is called in its context.

    Attributes:
        last_read_times: by a tensor's identity, the time of the last operation that read it.
        prefix_token_counts: by the length of a token sequence, the number of learned tokens that
            were concatenated in front of the image's.
    """

    def __init__(self, images: Iterable[Tensor], clock: Iterator[int]) -> None:
        super().__init__()
        self.last_read_times: dict[int, int] = {}
        self.prefix_token_counts: dict[int, int] = {}
        self._clock = clock
        self._identities = WeakIdKeyDictionary()
        self._nodes = WeakIdKeyDictionary()
        for image in images:
            self._nodes[image] = Node(depends_on_images=True)

    def get_identity(self, tensor: Tensor) -> int:
        """Return a number that is unique to the tensor object. Unlike ``id``, it is not reused."""
        identity: int = self._identities.setdefault(tensor, next(self._clock))
        return identity

    def get_node(self, tensor: Tensor) -> Node:
        node: Node = self._nodes.setdefault(tensor, Node())
        return node

    def record_reads(self, tree: Any) -> list[Node]:
        tensors = _list_tensors(tree)
        self.last_read_times |= {self.get_identity(each): next(self._clock) for each in tensors}
        return [self.get_node(each) for each in tensors]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        written = [args[0]] if func is Tensor.__setitem__ else _list_tensors(result)
        if written:
            parents = self.record_reads(args[0] if func in _CONVERSIONS else (args, kwargs))
            if args and result is args[0] and not func.__name__.endswith("_"):
                return result  # a conversion that changed nothing
            if func in _CONCATENATIONS and args:
                self._record_prefix(args[0], result)
            depends_on_images = any(each.depends_on_images for each in parents)
            first_layers = frozenset[str]().union(*(each.first_layers for each in parents))
            for tensor in written:
                self._nodes[tensor] = Node(parents, depends_on_images, first_layers)
        return result

    def _record_prefix(self, parts: Sequence[Tensor], result: Tensor) -> None:
        if result.dim() != 3 or parts[0].dim() != 3 or self.get_node(parts[0]).depends_on_images:
            return
        for dim in (0, 1):
            if parts[0].shape[dim] != result.shape[dim]:
                length = parts[-1].shape[dim]
                if self.get_node(parts[-1]).depends_on_images:
                    added_count = result.shape[dim] - length
                    earlier_count = self.prefix_token_counts.get(length, 0)
                    self.prefix_token_counts[result.shape[dim]] = earlier_count + added_count


def _list_tensors(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]
