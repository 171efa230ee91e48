"""The restyling equations, out of place and with no branch on a shape or a value.

Compilers, ``torch.func``, FX and second derivatives use them, and the faster paths are tested
against them. Statistics, their changes and their gradients are at least float32, and keep the
features' dimensions, with size 1 for the positions.
"""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from .layout import Layout

Perturbation = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps the means and deviations to their changes."""
GradientFlow = Literal["full", "normalization", "none"]
"""Where gradients pass through the statistics. "normalization" excludes the perturbation."""


def _promote(z: Tensor) -> Tensor:
    return z.to(torch.promote_types(z.dtype, torch.float32))


def compute_moments(z: Tensor, layout: Layout, eps: float) -> tuple[Tensor, Tensor]:
    """Return the mean and the deviation over positions."""
    values, dims = _promote(layout.positions(z)), layout.position_dims
    mean = values.mean(dims, keepdim=True)
    # The variance's first derivative in the mean is zero, and would cost compiled code a pass.
    center = mean.detach() if torch.compiler.is_compiling() else mean
    return mean, ((values - center).square().mean(dims, keepdim=True) + eps).sqrt()


def compute_restyled(
    z: Tensor, perturb: Perturbation, layout: Layout, eps: float, flow: GradientFlow
) -> Tensor:
    """Scale ``z`` about its mean by ``(std + d_std) / std``, then add ``d_mean``."""
    values = _promote(z)
    mean, std = compute_moments(values.detach() if flow == "none" else values, layout, eps)
    d_mean, d_std = perturb(mean, std) if flow == "full" else perturb(mean.detach(), std.detach())
    restyled = values + (values - mean) * (d_std / std) + d_mean
    return layout.restore_prefix(restyled, values).to(z.dtype)


def backpropagate_moments(
    z: Tensor, mean: Tensor, std: Tensor, g_mean: Tensor, g_std: Tensor, layout: Layout
) -> Tensor:
    """Return the gradient for ``z``, given the gradients for its moments."""
    g_z = ((z - mean) * (g_std / std) + g_mean) / layout.count_positions(z)
    return layout.restore_prefix(g_z, g_z.new_zeros(()).expand_as(g_z))


def compute_gradients(
    grad: Tensor, z: Tensor, d_std: Tensor, layout: Layout, eps: float, flow: GradientFlow
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients for ``z``, ``d_mean`` and ``d_std``, taken as independent inputs."""
    z, grad = z.detach() if flow == "none" else z, _promote(grad)
    mean, std = compute_moments(z, layout, eps)
    g_mean, g_std = layout.sum_positions(grad), layout.sum_positions(grad * (z - mean)) / std
    direct = grad
    if flow != "none":
        direct = grad - backpropagate_moments(z, mean, std, g_mean, g_std, layout)
    return layout.restore_prefix(grad + direct * (d_std / std), grad), g_mean, g_std
