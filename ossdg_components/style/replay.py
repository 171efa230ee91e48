"""Making a recomputed call repeat its first call, under gradient checkpointing.

By the time a checkpointed block runs again, later calls have updated the layer's state and a
``style_aug_disabled`` context has ended. Checkpointing does restore the random state, so the
53-bit uniform sample that a layer draws on every call identifies the call that is repeated.
"""

import copy
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from .._torch_compat import is_in_backward, tree_leaves, tree_map

MAX_PENDING_CALLS = 256


def copy_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return a deep copy of ``state``, with its tensors detached."""
    state_copy: dict[str, Any] = tree_map(
        lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf),
        state,
    )
    return state_copy


@dataclass
class _Call:
    state: dict[str, Any] | None
    is_replayed: bool = False
    is_ambiguous: bool = False


class CallLog:
    """The latest calls inside a checkpointed region, keyed by their uniform sample."""

    def __init__(self) -> None:
        self._calls: dict[float, _Call] = {}

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()  # a copy of the layer has no backward pending

    def record_call(self, key: float, state: dict[str, Any] | None) -> None:
        """Store the layer's state before the call, or None if the layer is not applied."""
        call, earlier = _Call(state), self._calls.pop(key, None)
        if earlier is not None and not earlier.is_replayed:
            # Comparing tensors would synchronize the device, so they count as different.
            has_tensors = any(isinstance(x, Tensor) for x in tree_leaves((state, earlier.state)))
            call.is_ambiguous = earlier.is_ambiguous or has_tensors or earlier.state != state
        self._calls[key] = call
        if len(self._calls) > MAX_PENDING_CALLS:
            del self._calls[next(iter(self._calls))]

    def get_recorded_state(self, key: float) -> dict[str, Any] | None:
        """Return the ``state`` that :meth:`record_call` stored under ``key``."""
        call = self._calls.get(key)
        if call is None:
            raise RuntimeError(
                "A checkpointed style layer cannot find the call that it must repeat. Keep "
                f"preserve_rng_state=True, make at most {MAX_PENDING_CALLS} calls before a "
                "backward, and change between train() and eval() only after it."
            )
        call.is_replayed = True
        if call.is_ambiguous:
            raise RuntimeError(
                "A checkpointed style layer ran twice from the same random state before this "
                "backward, and cannot distinguish the calls. Do not reseed between them."
            )
        return call.state


def reject_recomputation() -> None:
    """Raise in a checkpoint's recomputation, for calls that a :class:`CallLog` cannot record."""
    if is_in_backward():
        raise RuntimeError(
            "Gradient checkpointing is recomputing a style layer that is compiled, captured in a "
            "CUDA graph or inside a torch.func transform, which would give wrong gradients. "
            "Compile the whole model, not the blocks inside gradient checkpointing; in the other "
            "cases, turn checkpointing off."
        )


def _copy_unless_recomputed(sample: Tensor) -> Tensor:
    reject_recomputation()
    return sample.clone()


# An operator is opaque to the compiler, so the check runs on every call.
torch.library.define("ossdg_components::copy_unless_recomputed", "(Tensor sample) -> Tensor")
torch.library.impl("ossdg_components::copy_unless_recomputed", "default", _copy_unless_recomputed)


def sample_uniform_on_device(device: torch.device) -> Tensor:
    """Return a uniform sample that raises if it is ever recomputed."""
    sample = torch.rand((), dtype=torch.float32, device=device)
    checked: Tensor = torch.ops.ossdg_components.copy_unless_recomputed(sample)
    return checked
