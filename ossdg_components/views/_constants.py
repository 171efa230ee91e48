"""Per-channel constants on an image's device."""

from collections.abc import Sequence

import torch
from torch import Tensor


def create_channel_constants(values: Sequence[float], images: Tensor) -> Tensor:
    """Return ``values`` as ``(C, 1, 1)``, with the dtype and device of ``images``."""
    if images.is_cpu:
        return torch.tensor(values, dtype=images.dtype, device="cpu").view(-1, 1, 1)
    # A copy from the host either synchronizes or, with non_blocking, is safe on CUDA alone.
    return torch.stack([images.new_full((1, 1), value) for value in values])


def convert_to_floats(values: float | Sequence[float] | Tensor) -> tuple[float, ...]:
    return tuple(torch.as_tensor(values, dtype=torch.float64, device="cpu").flatten().tolist())
