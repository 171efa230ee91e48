"""How an inserted layer is attached to a module, without renaming keys or changing the call graph.

The *host* is the module whose output is restyled: its instance ``forward`` calls the layer. A
wrapper around the host would rename keys, and a forward hook is skipped when ``torch.compile``
reuses a plain model's graph.

The *owner* holds the layer in a child named ``style_aug``, so that mode, device, state dict and
buffer synchronization follow the module tree. It is the host, unless the host runs all its
children, as a RegNet stage or a dense block does: then it is the host's last block.
"""

import inspect
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .._torch_compat import CHECKPOINT_WRAPPER_PREFIX, tree_flatten, tree_unflatten
from ..style.base import StyleLayer
from .train_hooks import restore_attribute

CONTAINER_NAME = "style_aug"
_CHILD_ITERATORS = {"children", "named_children", "_modules"}


class StyledForward:
    """Replaces a host's ``forward``. An object, as a closure would not survive a copy.

    Attributes:
        leaf: the index of the feature map in the host's flattened return value.
        key: the layer's name in its container. With the owner's path, it identifies the site.
        owner_path: the path from the module that the site names to the owner, as ``".1"``.
        output_suffix: ``"[i]"`` for the i-th of several feature maps, or empty.
        order: the identity of the ``insert_style_aug`` call, and the site's index in it.
    """

    def __init__(
        self,
        site_module: nn.Module,
        host: nn.Module,
        leaf: int,
        layer: StyleLayer,
        output_suffix: str,
        order: tuple[object, int],
    ) -> None:
        self.host, self.owner = host, find_owner(host)
        self.leaf, self.layer = leaf, layer
        self.output_suffix, self.order = output_suffix, order
        self.owner_path = _get_relative_path(site_module, self.owner)
        depth = _get_relative_path(host, self.owner).count(".")
        self.key = f"{leaf}_up{depth}" if depth else str(leaf)
        self.owner_is_host = not depth
        self.is_attached = False
        self.previous: Any = None
        self.initial_state = {name: each.clone() for name, each in layer.state_dict().items()}
        self.save_exclusions: list[tuple[set[str], set[str]]] = []

    def attach(self) -> None:
        if not hasattr(self.owner, CONTAINER_NAME):
            self.owner.add_module(CONTAINER_NAME, InsertedLayers().train(self.host.training))
        container: Any = self.owner.get_submodule(CONTAINER_NAME)
        container.add_module(self.key, self.layer.train(self.host.training))
        container.forwards[self.key] = self
        self.previous, self.is_attached = vars(self.host).get("forward"), True
        vars(self.host)["forward"] = self

    def detach(self) -> None:
        """Restore the host's ``forward``. Inside a later wrapper, this one passes through."""
        if not self.is_attached:
            return
        self.is_attached = False
        while isinstance(outer := vars(self.host).get("forward"), StyledForward):
            if outer.is_attached:
                break
            restore_attribute(self.host, "forward", outer.previous)
        container: Any = self.owner.get_submodule(CONTAINER_NAME)
        del container.forwards[self.key]
        delattr(container, self.key)
        if not container.forwards:
            delattr(self.owner, CONTAINER_NAME)
        for excluded_keys, own_keys in self.save_exclusions:
            excluded_keys -= own_keys

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.previous is None:
            output = type(self.host).forward(self.host, *args, **kwargs)
        else:
            output = self.previous(*args, **kwargs)
        # A replaced owner no longer receives eval(), so the host's mode counts too.
        if not (self.is_attached and (self.owner_is_host or self.host.training)):
            return output
        if isinstance(output, Tensor):
            return self.layer(output) if self.layer.training else output
        leaves, structure = tree_flatten(output)
        features = leaves[self.leaf] if self.leaf < len(leaves) else None
        # An FX graph keeps the layer in eval mode too, as the graph may be trained later.
        if not (self.layer.training or isinstance(features, Proxy)):
            return output
        styled = self.layer(features)
        return tree_unflatten([styled if each is features else each for each in leaves], structure)


class InsertedLayers(nn.Module):
    """The child through which a module owns its inserted layers."""

    def __init__(self) -> None:
        super().__init__()
        self.forwards: dict[str, StyledForward] = {}

    def forward(self, features: Any) -> Any:
        return features  # an empty Sequential that owns a layer runs this module

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_exporting() and not self.training:
            return iter(())  # or the layers' unused buffers become inputs of the graph
        return super().named_modules(*args, **kwargs)

    def _replicate_for_data_parallel(self) -> Self:
        raise RuntimeError(
            "nn.DataParallel's replicas would run the first GPU's modules at each style layer. "
            "Use DistributedDataParallel, or call remove_style_aug."
        )

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if not any(key.startswith(prefix) for key in state_dict):  # saved before the insertion
            for key, forward in self.forwards.items():
                for name, current in forward.layer.state_dict().items():
                    device = "cpu" if current.is_meta else current.device
                    initial = forward.initial_state[name]
                    state_dict[f"{prefix}{key}.{name}"] = initial.to(device, copy=True)
        super()._load_from_state_dict(state_dict, prefix, *args)


def find_owner(host: nn.Module) -> nn.Module:
    """Return the host or, while that would run an added child, its last child."""
    children = [each for each in host.children() if not isinstance(each, InsertedLayers)]
    return find_owner(children[-1]) if children and _iterates_over_children(host) else host


def _iterates_over_children(module: nn.Module) -> bool:
    if hasattr(type(module), "__iter__"):
        return True
    classes = [each for each in type(module).__mro__ if each not in (nn.Module, object)]
    methods = [each for cls in classes for each in vars(cls).values() if inspect.isfunction(each)]
    codes = [getattr(inspect.unwrap(method), "__code__", method.__code__) for method in methods]
    return any(_CHILD_ITERATORS.intersection(code.co_names) for code in codes)


def _get_relative_path(parent: nn.Module, module: nn.Module) -> str:
    name = next(name for name, each in parent.named_modules() if each is module)
    return f".{name}" if name else ""


def iterate_forwards(model: nn.Module) -> Iterator[tuple[str, StyledForward]]:
    """Yield each inserted layer's state dict prefix, such as ``"layer1.1.style_aug.0."``."""
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, InsertedLayers):
            path = name.replace(CHECKPOINT_WRAPPER_PREFIX, "")  # as the state dict omits it
            for key, forward in module.forwards.items():
                yield f"{path}.{key}.", forward


def get_plain_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return ``model.state_dict()`` without the entries of inserted style layers."""
    state, prefixes = model.state_dict(), tuple(prefix for prefix, _ in iterate_forwards(model))
    for key in [key for key in state if key.startswith(prefixes)]:
        del state[key]
    return state
