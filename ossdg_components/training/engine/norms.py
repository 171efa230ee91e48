"""Keeping part of BatchNorm's pretrained statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class PretrainedStatistics:
    """Stores a model's running statistics, to mix them back in for validation and saving.

    One source domain's statistics scale other domains badly: after training on white sketches,
    every photo lies far outside them. The pretraining data is much broader.
    """

    def __init__(self, model: nn.Module, weight: float) -> None:
        self.model, self.weight = model, weight
        self._pretrained: dict[str, Tensor] = {
            f"{prefix}.{name}": norm.get_buffer(name).clone()
            for prefix, norm in model.named_modules()
            if (mean := getattr(norm, "running_mean", None)) is not None and mean.any()
            for name in ("running_mean", "running_var")
        }

    @contextmanager
    def mix_into_model(self) -> Iterator[None]:
        learned = {name: self.model.get_buffer(name).clone() for name in self._pretrained}
        with torch.no_grad():
            try:
                for name, pretrained in self._pretrained.items():
                    self.model.get_buffer(name).lerp_(pretrained, self.weight)
                yield
            finally:
                for name, value in learned.items():
                    self.model.get_buffer(name).copy_(value)
