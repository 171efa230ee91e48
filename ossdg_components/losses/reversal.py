"""Gradient reversal, which lets one optimiser train two adversaries."""

from typing import Any

import torch
from torch import Tensor, nn

from .._checks import check_not_negative
from .._fx import trace_as_leaf


class _ReverseGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(features: Tensor, scale: Tensor) -> Tensor:
        return features.clone()  # an in-place activation after a view would raise

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (scale,) = ctx.saved_tensors
        return -scale * gradient, None


@trace_as_leaf
def reverse_gradient(features: Tensor, scale: float | Tensor = 1.0) -> Tensor:
    """Apply :class:`GradientReversal`, which gives the formula, the arguments and the shapes.

    A scalar tensor as ``scale`` follows a schedule without recompilation or synchronization.

    Example:
        >>> features = torch.ones(2, requires_grad=True)
        >>> torch.autograd.grad(reverse_gradient(features, torch.tensor(0.5)).sum(), features)
        (tensor([-0.5000, -0.5000]),)
    """
    if not isinstance(scale, Tensor):
        check_not_negative("scale", scale)
        dtype = torch.promote_types(features.dtype, torch.float32)
        scale = features.new_full((), scale, dtype=dtype)
    reversed_features: Tensor = _ReverseGradient.apply(features, scale)
    return reversed_features


class GradientReversal(nn.Module):
    r"""A layer that returns its input and negates the gradient (Ganin and Lempitsky, 2015).

    .. math:: R(x) = x \qquad \frac{\partial R}{\partial x} = -\lambda I

    The layers after it minimise a loss, and the layers before it maximise that loss.

    Args:
        scale: the factor :math:`\lambda`, at least 0. You can assign the attribute between steps.

    Shape:
        - Input: any.
        - Output: the same.

    Example:
        >>> features = torch.ones(2, requires_grad=True)
        >>> torch.autograd.grad(GradientReversal()(features).sum(), features)
        (tensor([-1., -1.]),)
    """

    def __init__(self, scale: float = 1.0) -> None:
        super().__init__()
        check_not_negative("scale", scale)
        self.scale = scale

    def forward(self, features: Tensor) -> Tensor:
        return reverse_gradient(features, self.scale)

    def extra_repr(self) -> str:
        return f"scale={self.scale}"
