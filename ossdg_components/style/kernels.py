"""Eager restyling from torch's operators, in as few passes over the features as they allow.

A kernel keeps no tensor. Each direction allocates one ``workspace`` like the features, which holds
intermediate values and then the result. Prefix tokens of a result are left undefined.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .layout import Layout

CHUNK_ELEMENTS_PER_THREAD = 2**20
HALF_DTYPES = (torch.float16, torch.bfloat16)


class GradientTerms(NamedTuple):
    """The gradient for ``z`` is ``scale * grad + slope * (z - mean) + offset``."""

    scale: Tensor
    slope: Tensor
    offset: Tensor


class Kernel:
    """For float32 and float64 on any device. ``g_mean`` and ``g_std`` belong to the changes."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def compute_moments(
        self, z: Tensor, eps: float, workspace: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean, the deviation, and the workspace that :meth:`shift` takes."""
        mean = self.layout.positions(z).mean(self.layout.position_dims, keepdim=True)
        centered = torch.sub(z, mean, out=workspace)
        return mean, self._compute_deviation(centered, eps, 1.0, None), centered

    def shift(
        self, z: Tensor, mean: Tensor, std: Tensor, d_mean: Tensor, d_std: Tensor, workspace: Tensor
    ) -> Tensor:
        """Return ``z`` with the changed moments."""
        return self._apply_affine(workspace, (std + d_std) / std, mean + d_mean, workspace)

    def sum_gradients(
        self, grad: Tensor, z: Tensor, mean: Tensor, std: Tensor, workspace: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return ``g_mean`` and ``g_std``, and prepare ``workspace`` for the next method."""
        g_mean = self.layout.sum_positions(grad)
        products = self.layout.sum_positions(torch.mul(z, grad, out=workspace))
        return g_mean, products.addcmul_(mean, g_mean, value=-1).div_(std)

    def combine_gradients(
        self, grad: Tensor, z: Tensor, mean: Tensor, terms: GradientTerms, workspace: Tensor
    ) -> Tensor:
        """Return the gradient for ``z``."""
        offset = terms.offset.addcmul(mean, terms.slope, value=-1)
        return self._apply_affine(z, terms.slope, offset, workspace).addcmul_(grad, terms.scale)

    def compute_gradients(
        self,
        grad: Tensor,
        z: Tensor,
        mean: Tensor,
        std: Tensor,
        d_std: Tensor,
        workspace: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradient for ``z``, ``g_mean`` and ``g_std``, if the changes ignore ``z``."""
        workspace = torch.empty_like(z) if workspace is None else workspace
        g_mean, g_std = self.sum_gradients(grad, z, mean, std, workspace)
        gain = d_std / std
        weight = gain / -self.layout.count_positions(z)
        terms = GradientTerms(gain.add_(1), (weight * g_std).div_(std), weight * g_mean)
        return self.combine_gradients(grad, z, mean, terms, workspace), g_mean, g_std

    def _compute_deviation(
        self, centered: Tensor, eps: float, factor: float, dtype: torch.dtype | None
    ) -> Tensor:
        """Return the deviation of ``factor * centered``, accumulated in ``dtype``."""
        values, dims = self.layout.positions(centered), self.layout.position_dims
        norm: Tensor = torch.linalg.vector_norm(values, 2, dims, True, dtype=dtype)
        weight = factor**2 / self.layout.count_positions(centered)
        return torch.full_like(norm, eps).addcmul_(norm, norm, value=weight).sqrt_()

    def _apply_affine(self, values: Tensor, scale: Tensor, offset: Tensor, out: Tensor) -> Tensor:
        if values.is_cpu and values.stride(self.layout.channel_dim) != 1:
            # addcmul is not vectorized when two operands are constant along a row.
            return torch.mul(values, scale, out=out).add_(offset)
        return torch.addcmul(offset, values, scale, out=out)


class HalfKernel(Kernel):
    """For 16 bits: operators compute in float32, and the features are never copied to float32."""

    def compute_moments(
        self, z: Tensor, eps: float, workspace: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        values, dims = self.layout.positions(z), self.layout.position_dims
        mean = values.mean(dims, keepdim=True, dtype=torch.float32)
        halved = self._center_and_halve(z, mean, workspace)
        return mean, self._compute_deviation(halved, eps, 2.0, torch.float32), halved

    def shift(
        self, z: Tensor, mean: Tensor, std: Tensor, d_mean: Tensor, d_std: Tensor, workspace: Tensor
    ) -> Tensor:
        gain = d_std / std
        # Reading z, not the workspace, rounds the result once.
        return torch.addcmul(d_mean.addcmul(mean, gain, value=-1), z, gain + 1, out=workspace)

    def sum_gradients(
        self, grad: Tensor, z: Tensor, mean: Tensor, std: Tensor, workspace: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        halved = self._center_and_halve(z, mean, workspace)
        # Products can overflow float16. The float32 operand makes addcmul compute in float32.
        products = torch.empty_like(z, dtype=torch.float32 if z.dtype == torch.float16 else None)
        torch.addcmul(torch.zeros_like(mean), halved, grad, value=2, out=products)
        g_mean = self.layout.sum_positions(grad, torch.float32)
        return g_mean, self.layout.sum_positions(products, torch.float32).div_(std)

    def combine_gradients(
        self, grad: Tensor, z: Tensor, mean: Tensor, terms: GradientTerms, workspace: Tensor
    ) -> Tensor:
        # These two terms cancel when grad is constant, so they are added before any rounding.
        scaled = torch.addcmul(terms.offset, grad, terms.scale, out=torch.empty_like(z))
        return torch.addcmul(scaled, workspace, terms.slope, value=2, out=workspace)

    @staticmethod
    def _center_and_halve(z: Tensor, mean: Tensor, out: Tensor | None) -> Tensor:
        """Return ``(z - mean) / 2``, which cannot overflow float16."""
        return torch.add(mean * -0.5, z, alpha=0.5, out=torch.empty_like(z) if out is None else out)


class RowKernel(Kernel):
    """For CPU tensors in which each channel is contiguous: torch's fused norm kernels."""

    def compute_moments(
        self, z: Tensor, eps: float, workspace: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, position_count = self.layout.to_channels_first(z), self.layout.count_positions(z)
        batch_size, channel_count = rows.shape[:2]
        normalized, mean, inverse_std = torch.native_group_norm(
            rows, None, None, batch_size, channel_count, position_count, channel_count, eps
        )
        mean = self.layout.reshape_for_broadcast(mean)
        normalized.as_strided_(z.shape, z.stride())
        return mean, inverse_std.reciprocal_().view_as(mean), normalized

    def shift(
        self, z: Tensor, mean: Tensor, std: Tensor, d_mean: Tensor, d_std: Tensor, workspace: Tensor
    ) -> Tensor:
        return workspace.mul_(std + d_std).add_(mean + d_mean)

    def sum_gradients(
        self, grad: Tensor, z: Tensor, mean: Tensor, std: Tensor, workspace: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return self._run_instance_norm_backward(grad, z, mean, std, None)[1:]

    def compute_gradients(
        self,
        grad: Tensor,
        z: Tensor,
        mean: Tensor,
        std: Tensor,
        d_std: Tensor,
        workspace: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        # The output is z plus an instance norm whose weight is d_std.
        g_z, g_mean, g_std = self._run_instance_norm_backward(grad, z, mean, std, d_std.flatten())
        return g_z.as_strided_(z.shape, z.stride()).add_(grad), g_mean, g_std

    def _run_instance_norm_backward(
        self, grad: Tensor, z: Tensor, mean: Tensor, std: Tensor, weight: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradient for ``z`` (only given a ``weight``), ``g_mean`` and ``g_std``."""
        shape = 1, mean.numel(), -1  # an instance norm is the batch norm of one sample
        running, saved = (None, None), (mean.flatten(), std.reciprocal().flatten())
        is_training, eps, output_mask = True, 0.0, (weight is not None, True, True)
        g_z, g_std, g_mean = torch.ops.aten.native_batch_norm_backward.default(
            self.layout.to_channels_first(grad).reshape(shape),
            self.layout.to_channels_first(z).reshape(shape),
            *(weight, *running, *saved, is_training, eps, output_mask),  # keywords are slower
        )
        return g_z, g_mean.view_as(mean), g_std.view_as(std)


class PromotingKernel(Kernel):
    """For 16 bits on a CPU, where each mixed-dtype operator would convert its operands again."""

    def __init__(self, inner: Kernel) -> None:
        super().__init__(inner.layout)
        self.inner = inner

    def compute_moments(
        self, z: Tensor, eps: float, workspace: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        values = z.float()
        mean, std, _ = self.inner.compute_moments(values, eps, values)
        return mean, std, torch.empty_like(z) if workspace is None else workspace

    def shift(
        self, z: Tensor, mean: Tensor, std: Tensor, d_mean: Tensor, d_std: Tensor, workspace: Tensor
    ) -> Tensor:
        return workspace.copy_(super().shift(z, mean, std, d_mean, d_std, z.float().sub_(mean)))

    def sum_gradients(
        self, grad: Tensor, z: Tensor, mean: Tensor, std: Tensor, workspace: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        values = z.float()
        return self.inner.sum_gradients(grad.float(), values, mean, std, values)

    def combine_gradients(
        self, grad: Tensor, z: Tensor, mean: Tensor, terms: GradientTerms, workspace: Tensor
    ) -> Tensor:
        values = z.float()
        return workspace.copy_(super().combine_gradients(grad.float(), values, mean, terms, values))

    def compute_gradients(
        self,
        grad: Tensor,
        z: Tensor,
        mean: Tensor,
        std: Tensor,
        d_std: Tensor,
        workspace: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        g_z, g_mean, g_std = self.inner.compute_gradients(grad.float(), z.float(), mean, std, d_std)
        return g_z.to(z.dtype) if workspace is None else workspace.copy_(g_z), g_mean, g_std


class ChunkedKernel(Kernel):
    """Runs ``inner`` on a few samples at a time, so that its later passes hit the CPU's cache."""

    def __init__(self, inner: Kernel, chunk_size: int) -> None:
        super().__init__(inner.layout)
        self.inner = inner
        self.chunk_size = chunk_size

    def compute_moments(
        self, z: Tensor, eps: float, workspace: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        workspace = torch.empty_like(z)
        chunks = self._split(z, workspace)
        results = [self.inner.compute_moments(chunk, eps, out)[:2] for chunk, out in chunks]
        return *self._concatenate(results), workspace

    def shift(
        self, z: Tensor, mean: Tensor, std: Tensor, d_mean: Tensor, d_std: Tensor, workspace: Tensor
    ) -> Tensor:
        for chunk in self._split(z, mean, std, d_mean, d_std, workspace):
            self.inner.shift(*chunk)
        return workspace

    def sum_gradients(
        self, grad: Tensor, z: Tensor, mean: Tensor, std: Tensor, workspace: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        workspace = torch.empty_like(z) if workspace is None else workspace
        chunks = self._split(grad, z, mean, std, workspace)
        return self._concatenate([self.inner.sum_gradients(*chunk) for chunk in chunks])

    def combine_gradients(
        self, grad: Tensor, z: Tensor, mean: Tensor, terms: GradientTerms, workspace: Tensor
    ) -> Tensor:
        for chunk in self._split(grad, z, mean, workspace, *terms):
            chunk_grad, chunk_z, chunk_mean, out, *chunk_terms = chunk
            self.inner.combine_gradients(
                chunk_grad, chunk_z, chunk_mean, GradientTerms(*chunk_terms), out
            )
        return workspace

    def compute_gradients(
        self,
        grad: Tensor,
        z: Tensor,
        mean: Tensor,
        std: Tensor,
        d_std: Tensor,
        workspace: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        workspace = torch.empty_like(z)
        chunks = self._split(grad, z, mean, std, d_std, workspace)
        results = [self.inner.compute_gradients(*chunk)[1:] for chunk in chunks]
        return workspace, *self._concatenate(results)

    def _split(self, *tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
        dim = self.layout.batch_dim
        return zip(*(tensor.split(self.chunk_size, dim) for tensor in tensors), strict=True)

    def _concatenate(self, pairs: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        first, second = (
            torch.cat(part, self.layout.batch_dim) for part in zip(*pairs, strict=True)
        )
        return first, second


def select_kernel(z: Tensor, layout: Layout) -> Kernel:
    """Return the fastest kernel for the device, dtype, size and strides of ``z``."""
    is_half = z.dtype in HALF_DTYPES
    if not z.is_cpu:
        return HalfKernel(layout) if is_half else Kernel(layout)
    may_have_rows = z.stride(layout.channel_dim) > 1 and not layout.num_prefix_tokens
    has_rows = may_have_rows and layout.to_channels_first(z).is_contiguous()
    kernel = RowKernel(layout) if has_rows else Kernel(layout)
    if is_half:
        kernel = PromotingKernel(kernel)
    elif has_rows:
        return kernel
    thread_count, batch_size = torch.get_num_threads(), z.shape[layout.batch_dim]
    chunk_count = max(z.numel() // (CHUNK_ELEMENTS_PER_THREAD * thread_count), 1)
    # A multiple of thread_count, as a reduction gives each thread whole samples.
    chunk_size = thread_count * math.ceil(batch_size / (chunk_count * thread_count))
    return ChunkedKernel(kernel, chunk_size) if chunk_size < batch_size else kernel
