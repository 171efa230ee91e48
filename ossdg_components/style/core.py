"""The statistics-and-restyle core that the style layers share.

In eager mode, autograd functions around a kernel save only the input. Compilers and transforms
get the plain formulas.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from .._checks import check_not_negative
from .._torch_compat import is_functorch_active
from . import formulas
from .formulas import GradientFlow, Perturbation
from .kernels import HALF_DTYPES, GradientTerms, Kernel, select_kernel
from .layout import Layout, LayoutName


def restyle(
    features: Tensor,
    perturb: Perturbation,
    *,
    eps: float = 1e-6,
    layout: LayoutName = "NCHW",
    num_prefix_tokens: int = 0,
    detach_statistics: bool = False,
) -> Tensor:
    r"""Change each sample's channel means and standard deviations by a function of your own.

    With :math:`\mu` and :math:`\sigma = \sqrt{\mathrm{Var}(z) + \epsilon}` taken over positions
    (biased), and :math:`(\Delta_\mu, \Delta_\sigma) = \mathrm{perturb}(\mu, \sigma)`:

    .. math:: z^* = (\sigma + \Delta_\sigma) \frac{z - \mu}{\sigma} + \mu + \Delta_\mu

    Args:
        features: a floating-point tensor in ``layout``.
        perturb: a function from the means and the standard deviations to their changes. All four
            have shape :math:`(B, C)` and are at least float32. Gradients flow through it.
        eps: a small value that is added to the variance, :math:`\epsilon`.
        layout: the order of the dimensions, as in :class:`StyleLayer`.
        num_prefix_tokens: the number of leading class or register tokens, which are neither read
            nor changed.
        detach_statistics: treat :math:`\mu` and :math:`\sigma` as constants, as MixStyle does.

    Returns:
        A tensor with the shape, dtype and memory format of ``features``.

    Example:
        >>> features = torch.tensor([[[[1.0, 3.0]]]])
        >>> restyle(features, lambda mean, std: (-mean, std))
        tensor([[[[-2.,  2.]]]])
    """
    check_not_negative("eps", eps)
    parsed_layout = Layout(layout, num_prefix_tokens)
    if not isinstance(features, Proxy):
        parsed_layout.check(features)
    return restyle_unchecked(features, perturb, parsed_layout, eps, detach_statistics)


def restyle_unchecked(
    z: Tensor, perturb: Perturbation, layout: Layout, eps: float, detach_statistics: bool
) -> Tensor:
    """:func:`restyle` without its argument checks."""

    def perturb_broadcast(mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = mean.squeeze(layout.position_dims), std.squeeze(layout.position_dims)
        d_mean, d_std = (change.type_as(mean).expand_as(mean) for change in perturb(mean, std))
        return layout.reshape_for_broadcast(d_mean), layout.reshape_for_broadcast(d_std)

    flow: GradientFlow = "none" if detach_statistics else "full"
    return restyle_broadcast(z, perturb_broadcast, layout, eps, flow)


def is_traced(z: Tensor) -> bool:
    """Return whether a compiler, a ``torch.func`` transform or FX is processing ``z``."""
    return torch.compiler.is_compiling() or is_functorch_active() or isinstance(z, Proxy)


def restyle_broadcast(
    z: Tensor, perturb: Perturbation, layout: Layout, eps: float, flow: GradientFlow
) -> Tensor:
    """Restyle with statistics and changes that keep the dimensions of ``z``, which saves views."""
    if is_traced(z) or z.numel() == 0:
        return formulas.compute_restyled(z, perturb, layout, eps, flow)
    kernel = select_kernel(z, layout)
    moments = kernel.compute_moments(z.detach(), eps)
    mean, std, *links = _Moments.apply(z, moments, layout) if flow == "full" else moments[:2]
    restyled: Tensor = _Shift.apply(z, *perturb(mean, std), (kernel, eps, flow, *moments), *links)
    return restyled


class _Moments(torch.autograd.Function):
    """Attaches precomputed moments to ``z``, for a perturbation that passes gradients to them.

    Its other outputs are links to ``_Shift``, without values. In backward they carry the
    unfinished gradient here, so that the full-size result is written once, not twice and summed.
    """

    @staticmethod
    def forward(
        ctx: Any, z: Tensor, moments: tuple[Tensor, ...], layout: Layout
    ) -> tuple[Tensor, ...]:
        mean, std = moments[0].clone(), moments[1].clone()
        ctx.layout = layout
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(z, mean, std)
        links = (like.new_empty(()).expand_as(like) for like in (z, z, mean, mean, mean))
        return mean, std, *links

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor, None, None]:
        (z, mean, std), layout = ctx.saved_tensors, ctx.layout
        g_mean, g_std = (torch.zeros_like(mean) if g is None else g for g in grads[:2])
        grad, workspace, gain, g_d_mean, g_d_std = grads[2:]
        if grad is None:
            return formulas.backpropagate_moments(z, mean, std, g_mean, g_std, layout), None, None
        position_count = layout.count_positions(z)
        slope = g_std.addcmul(gain, g_d_std, value=-1).div_(std * position_count)
        offset = g_mean.addcmul(gain, g_d_mean, value=-1).div_(position_count)
        workspace = torch.empty_like(z) if workspace is None else workspace
        terms = GradientTerms(gain + 1, slope, offset)
        g_z = select_kernel(z, layout).combine_gradients(grad, z, mean, terms, workspace)
        return layout.restore_prefix_(g_z, grad), None, None


class _Shift(torch.autograd.Function):
    """Applies ``d_mean`` and ``d_std``. ``constants`` is a tuple to hide it from autograd."""

    @staticmethod
    def forward(
        ctx: Any,
        z: Tensor,
        d_mean: Tensor,
        d_std: Tensor,
        constants: tuple[Kernel, float, GradientFlow, Tensor, Tensor, Tensor],
        *links: Tensor,
    ) -> Tensor:
        kernel, eps, flow, mean, std, workspace = constants
        ctx.options = kernel.layout, eps, flow, len(links)
        needs_input = flow != "none" or any(ctx.needs_input_grad[1:3])
        ctx.save_for_backward(z if needs_input else None, mean, std, d_std)
        return kernel.layout.restore_prefix_(
            kernel.shift(z, mean, std, d_mean, d_std, workspace), z
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (z, mean, std, d_std), (layout, eps, flow, link_count) = ctx.saved_tensors, ctx.options
        no_links = (None,) * link_count
        if z is None:
            return scale_gradient(grad, std, d_std, layout), None, None, None
        if torch.is_grad_enabled():  # for a second derivative
            return *formulas.compute_gradients(grad, z, d_std, layout, eps, flow), None, *no_links
        # Selected again, as saved-tensor hooks may change the strides of z.
        kernel = select_kernel(z, layout)
        if flow == "normalization":
            g_z, g_mean, g_std = kernel.compute_gradients(grad, z, mean, std, d_std)
            return layout.restore_prefix_(g_z, grad), g_mean, g_std, None
        # Only 16-bit kernels leave values in the workspace for combine_gradients.
        workspace = torch.empty_like(z) if z.dtype in HALF_DTYPES else None
        sums = kernel.sum_gradients(grad, z, mean, std, workspace)
        if flow == "none":
            return scale_gradient(grad, std, d_std, layout), *sums, None
        return None, *sums, None, grad, workspace, d_std / std, *sums


def scale_gradient(grad: Tensor, std: Tensor, d_std: Tensor, layout: Layout) -> Tensor:
    """Return the gradient for ``z`` when its statistics are constants."""
    out = None if torch.is_grad_enabled() else torch.empty_like(grad)  # autograd rejects `out`
    return layout.restore_prefix_(torch.mul(grad, (std + d_std) / std, out=out), grad)
