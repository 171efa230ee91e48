"""The batch, channel and position dimensions of a feature tensor."""

from dataclasses import dataclass, field
from typing import Literal, get_args

import torch
from torch import Tensor

from .._checks import check_choice, check_count, check_floating, check_shape

LayoutName = Literal["NCHW", "NHWC", "NLC", "LNC", "NCL", "NCDHW", "NDHWC"]
TOKEN_LAYOUTS = ("NLC", "LNC")


@dataclass(frozen=True)
class Layout:
    """The order of a tensor's dimensions, and the number of leading tokens that are not positions.

    In ``name``, N is the batch, C the channels, and every other letter a position dimension.
    """

    name: LayoutName = "NCHW"
    num_prefix_tokens: int = 0
    batch_dim: int = field(init=False, repr=False)
    channel_dim: int = field(init=False, repr=False)
    """1, or -1 if the channels are last."""
    position_dims: tuple[int, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        check_choice("layout", self.name, get_args(LayoutName))
        check_count("num_prefix_tokens", self.num_prefix_tokens, 0)
        if self.num_prefix_tokens and self.name not in TOKEN_LAYOUTS:
            raise ValueError(f"num_prefix_tokens needs layout 'NLC' or 'LNC', got {self.name!r}")
        position_dims = tuple(dim for dim, letter in enumerate(self.name) if letter not in "NC")
        object.__setattr__(self, "position_dims", position_dims)
        object.__setattr__(self, "batch_dim", self.name.index("N"))
        object.__setattr__(self, "channel_dim", -1 if self.name.endswith("C") else 1)

    def check(self, features: Tensor, num_channels: int | str = "C") -> None:
        """Require a floating-point tensor in this layout, with at least one position."""
        has_rank = isinstance(features, Tensor) and features.dim() == len(self.name)
        if not (has_rank and features.shape[self.channel_dim] == num_channels):
            sizes = {"N": "B", "C": num_channels}
            check_shape("features", features, [sizes.get(axis, axis) for axis in self.name])
        check_floating("features", features)
        if self.count_positions(features) < 1:
            raise ValueError(
                f"features must have a position besides {self.num_prefix_tokens} prefix tokens, "
                f"got shape {tuple(features.shape)}"
            )

    def count_positions(self, features: Tensor) -> int:
        """Return the number of positions in one sample."""
        count, shape = 1, features.shape
        for dim in self.position_dims:
            count = count * shape[dim]
        return count - self.num_prefix_tokens

    def positions(self, features: Tensor) -> Tensor:
        """Return a view without the prefix tokens."""
        if not (count := self.num_prefix_tokens):
            return features
        return features[count:] if self.batch_dim else features[:, count:]

    def sum_positions(self, features: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Sum over positions, keeping their dimensions."""
        return self.positions(features).sum(self.position_dims, keepdim=True, dtype=dtype)

    def reshape_for_broadcast(self, values: Tensor) -> Tensor:
        """View ``(B, C)`` values with size 1 in each position dimension."""
        shape = [1] * len(self.name)
        shape[self.batch_dim], shape[self.channel_dim] = values.size(0), values.size(1)
        return values.view(shape)

    def to_channels_first(self, features: Tensor) -> Tensor:
        """Return a view as ``(B, C, *positions)``."""
        if self.channel_dim == 1:
            return features
        return features.movedim((self.batch_dim, -1), (0, 1))

    def restore_prefix(self, target: Tensor, source: Tensor) -> Tensor:
        """Return ``target`` with the prefix tokens of ``source``, out of place."""
        if count := self.num_prefix_tokens:
            (dim,) = self.position_dims
            return target.slice_scatter(source.narrow(dim, 0, count), dim, 0, count)
        return target

    def restore_prefix_(self, target: Tensor, source: Tensor) -> Tensor:
        """Overwrite the prefix tokens of ``target`` with those of ``source``."""
        if count := self.num_prefix_tokens:
            (dim,) = self.position_dims
            target.narrow(dim, 0, count).copy_(source.narrow(dim, 0, count))
        return target
