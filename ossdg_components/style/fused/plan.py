"""Launching the kernels. Grids and constants are computed once for each kind of input."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .. import formulas
from ..core import scale_gradient
from ..layout import Layout
from . import kernels

LayerName = Literal["gpsa", "dsu", "mixstyle"]

TILE_ELEMENTS = 2048
MAX_TILE_CHANNELS = 64  # where channels are contiguous
MAX_TILE_POSITIONS = 512  # where positions are contiguous
TARGET_PROGRAM_COUNT = 4096
MIN_TILES_PER_SPLIT = 4
MAX_SPLIT_COUNT = 128
BATCH_BLOCK_ELEMENTS = 512
MAX_BATCH_BLOCK_ELEMENTS = 4096
_CHANGE_KERNELS = {
    "gpsa": kernels.compute_gpsa_changes,
    "dsu": kernels.compute_dsu_changes,
    "mixstyle": kernels.compute_mixstyle_changes,
}


class UnsupportedInputError(ValueError):
    """The kernels cannot address this input, so the plain path must run."""


class Launcher:
    """One kernel with a fixed grid and fixed trailing arguments.

    After the first call it launches the compiled kernel directly, which skips Triton's argument
    inspection. So the dtypes and 16-byte alignment of the tensors must not vary between calls.
    """

    def __init__(self, kernel: Any, program_count: int, *constants: int) -> None:
        self.kernel, self.grid, self.constants = kernel, (program_count, 1, 1), constants
        self._launch: Callable[..., object] | None = None

    def __call__(self, *arguments: Tensor | float) -> None:
        if self._launch is not None:
            self._launch(*arguments, *self.constants)
        elif (compiled := self.kernel[self.grid](*arguments, *self.constants)) is not None:
            self._launch = compiled[self.grid]  # Triton's interpreter returns None


def _round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def _find_axis_strides(
    shape: Sequence[int], strides: Sequence[int], layout: Layout
) -> dict[str, int]:
    """Return the strides of N, C and L, the merged positions. Axes of size 1 are omitted."""
    axis_strides: dict[str, int] = {}
    expected_stride, previous_axis = 1, ""
    for stride, size, letter in sorted(zip(strides, shape, layout.name, strict=True)):
        if size > 1:
            axis = letter if letter in "NC" else "L"
            if stride != expected_stride or (axis in axis_strides and axis != previous_axis):
                raise UnsupportedInputError(f"strides {strides} leave gaps or separate positions")
            axis_strides.setdefault(axis, stride)
            expected_stride, previous_axis = stride * size, axis
    return axis_strides


class Plan:
    """The launches for one layer type, and one shape, stride order, dtype and device."""

    def __init__(
        self, name: LayerName, layout: Layout, shape: Sequence[int], strides: tuple[int, ...]
    ) -> None:
        self.name, self.layout, self.strides = name, layout, strides
        batch_size, channels = shape[layout.batch_dim], shape[layout.channel_dim]
        length = math.prod(shape[dim] for dim in layout.position_dims)
        axis_strides = _find_axis_strides(shape, strides, layout)
        is_channels_last = axis_strides.get("L") != 1
        if is_channels_last and axis_strides.get("C", 1) != 1:
            raise UnsupportedInputError(f"strides {strides} make the batch the innermost axis")
        batch_stride = axis_strides.get("N", 0)
        outer_stride = axis_strides.get("L" if is_channels_last else "C", 0)
        inner_size = channels if is_channels_last else length
        alignment = math.gcd(8, batch_stride, outer_stride, inner_size)

        max_inner = MAX_TILE_CHANNELS if is_channels_last else MAX_TILE_POSITIONS
        inner_block = min(_round_up_to_power_of_two(inner_size), max_inner)
        blocks = TILE_ELEMENTS // inner_block, inner_block
        block_l, block_c = blocks if is_channels_last else blocks[::-1]
        row_count, tile_count = (
            batch_size * math.ceil(channels / block_c),
            math.ceil(length / block_l),
        )
        split_count = min(TARGET_PROGRAM_COUNT // row_count, tile_count // MIN_TILES_PER_SPLIT)
        tiles_per_split = math.ceil(tile_count / max(1, min(split_count, MAX_SPLIT_COUNT)))
        split_count = math.ceil(tile_count / tiles_per_split)

        block_b = _round_up_to_power_of_two(batch_size)
        batch_block_c = max(BATCH_BLOCK_ELEMENTS // block_b, 1)
        if batch_size == 1:
            batch_block_c = _round_up_to_power_of_two(channels)
        self.plane_shape = batch_size, channels
        self.workspace_size = (kernels.PARTIALS.value + 2 * split_count) * batch_size * channels + 1
        if block_b * batch_block_c > MAX_BATCH_BLOCK_ELEMENTS:
            raise UnsupportedInputError(f"the statistics of shape {shape} exceed one block")
        if max(math.prod(shape), self.workspace_size) >= 2**31:
            raise UnsupportedInputError(f"shape {shape} overflows 32-bit offsets")

        sizes = batch_size, length, channels, layout.num_prefix_tokens, split_count
        addressing = *sizes, tiles_per_split, batch_stride, outer_stride
        tiling = row_count * split_count, *addressing, is_channels_last, alignment, block_l, block_c
        batching = math.ceil(channels / batch_block_c), *sizes, block_b, batch_block_c
        gpsa_terms = kernels.OWN_SUMS if split_count == 1 else kernels.PARTIAL_SUMS
        terms = {"gpsa": gpsa_terms, "dsu": kernels.STORED_TERMS, "mixstyle": kernels.NO_TERMS}[
            name
        ]
        self.needs_partial_sums = terms is kernels.PARTIAL_SUMS or terms is kernels.STORED_TERMS
        self.sum_features = Launcher(kernels.sum_features, *tiling, False)
        self.compute_changes = Launcher(_CHANGE_KERNELS[name], *batching)
        self.write_output = Launcher(kernels.write_output, *tiling)
        self.sum_gradients = Launcher(kernels.sum_features, *tiling, True)
        self.compute_dsu_terms = Launcher(kernels.compute_dsu_terms, *batching)
        self.write_gradient = Launcher(kernels.write_gradient, *tiling, terms.value)

    def restyle(self, z: Tensor, eps: float, *arguments: Tensor | float) -> Tensor:
        """Return the layer's output. ``arguments`` follow ``eps`` in its kernel's signature."""
        restyled: Tensor = _FusedRestyle.apply(z, (self, eps, arguments))
        return restyled

    def match_storage(self, tensor: Tensor) -> Tensor:
        """Return ``tensor``, or a copy with the strides and alignment that the kernels assume."""
        if tensor.stride() == self.strides and tensor.data_ptr() % 16 == 0:
            return tensor
        return tensor.new_empty_strided(tensor.shape, self.strides).copy_(tensor)


class _FusedRestyle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, call: tuple[Plan, float, tuple[Any, ...]]) -> Tensor:
        plan, eps, arguments = call
        values = plan.match_storage(z)
        workspace = z.new_zeros(plan.workspace_size, dtype=torch.float32)
        result = torch.empty_like(values)
        with torch.cuda.device_of(z):  # in backward, autograd selects the device
            plan.sum_features(values, values, workspace)
            plan.compute_changes(workspace, eps, *arguments)
            plan.write_output(values, result, workspace)
        ctx.plan, ctx.eps = plan, eps
        ctx.save_for_backward(None if plan.name == "mixstyle" else z, workspace)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (z, workspace), plan = ctx.saved_tensors, ctx.plan
        if torch.is_grad_enabled():
            return _differentiate_formulas(plan, grad, z, workspace, ctx.eps), None
        grad = plan.match_storage(grad)
        values, result = grad if z is None else plan.match_storage(z), torch.empty_like(grad)
        if workspace.data_ptr() % 16:  # a saved-tensor hook may return a slice of its own buffer
            workspace = workspace.clone()
        if plan.needs_partial_sums:
            plan.sum_gradients(values, grad, workspace)
        if plan.name == "dsu":
            plan.compute_dsu_terms(workspace, ctx.eps)
        plan.write_gradient(values, grad, result, workspace)
        return result, None


def _differentiate_formulas(
    plan: Plan, grad: Tensor, z: Tensor | None, workspace: Tensor, eps: float
) -> Tensor:
    """Return a gradient for ``z`` that has a derivative itself."""
    layout, planes = plan.layout, workspace[:-1].view(-1, *plan.plane_shape)
    _, std, d_mean, gain = map(layout.reshape_for_broadcast, planes[: kernels.PARTIALS.value])
    if z is None:
        return scale_gradient(grad, std, gain * std, layout)

    def attach_change(change: Tensor, moment: Tensor) -> Tensor:
        if plan.name != "dsu":
            return change
        deviation = (moment.var(layout.batch_dim, correction=0, keepdim=True) + eps).sqrt()
        return change * (deviation / deviation.detach())

    def perturb(new_mean: Tensor, new_std: Tensor) -> tuple[Tensor, Tensor]:
        return attach_change(d_mean, new_mean), attach_change(gain * std, new_std)

    restyled = formulas.compute_restyled(z, perturb, layout, eps, "full")
    return torch.autograd.grad(restyled, z, grad, create_graph=True)[0]
