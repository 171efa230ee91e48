"""Layers that mix a sample's style with another's in the batch: MixStyle and EFDMix."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._checks import check_positive, check_shape, promote_to_float32
from .._torch_compat import sample_dirichlet
from .base import OptionChecks, StyleLayer
from .fused import find_plan
from .layout import LayoutName


def _sample_other_domain_indices(domain_labels: Tensor) -> Tensor:
    """For each sample, draw the index of one with another label, or of any if there is none."""
    batch_size = domain_labels.shape[0]
    sorted_labels, order = domain_labels.sort(stable=True)
    start = torch.searchsorted(sorted_labels, domain_labels)
    own_count = (torch.searchsorted(sorted_labels, domain_labels, right=True) - start) % batch_size
    rank = torch.randint(2**31 - 1, (batch_size,), device=order.device) % (batch_size - own_count)
    return order[rank + own_count * (rank >= start)]  # skips the sample's own domain


class _MixingLayer(StyleLayer):
    _OPTION_CHECKS: ClassVar[OptionChecks] = StyleLayer._OPTION_CHECKS | {"alpha": check_positive}

    def __init__(
        self,
        num_channels: int,
        *,
        alpha: float = 0.1,
        p: float = 0.5,
        eps: float = 1e-6,
        layout: LayoutName = "NCHW",
        num_prefix_tokens: int = 0,
    ) -> None:
        super().__init__(
            num_channels, p=p, eps=eps, layout=layout, num_prefix_tokens=num_prefix_tokens
        )
        self.alpha = alpha
        self._domain_labels: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_domain_labels": None}  # they belong to one batch

    def _sample_partners(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return each sample's partner index (B,), and the partner's weight 1 - lambda (B, 1)."""
        batch_size, device = features.shape[self._layout.batch_dim], features.device
        if self._domain_labels is None:
            partners = torch.randperm(batch_size, device=device)
        else:
            check_shape("domain_labels", self._domain_labels, (batch_size,))
            partners = _sample_other_domain_indices(self._domain_labels.to(device))
        alpha = torch.full((batch_size, 2), self.alpha, dtype=torch.float32, device=device)
        return partners, 1 - sample_dirichlet(alpha)[:, :1]  # a marginal is Beta(alpha, alpha)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, alpha={self.alpha}"


class MixStyle(_MixingLayer):
    r"""A style layer that mixes the statistics of two samples (Zhou et al., ICLR 2021).

    Each sample's channel means :math:`\mu` and standard deviations :math:`\sigma` move towards
    those of a random partner in the batch, :math:`\tilde\mu` and :math:`\tilde\sigma`:

    .. math::
        z^* = \big(\lambda \sigma + (1 - \lambda) \tilde\sigma\big) \frac{z - \mu}{\sigma}
              + \lambda \mu + (1 - \lambda) \tilde\mu
        \qquad \lambda \sim \mathrm{Beta}(\alpha, \alpha)

    The statistics carry no gradient. The partners are a permutation of the batch, except inside
    :func:`mix_across_domains`. ``alpha`` is :math:`\alpha`. ``num_channels``, ``p``, ``eps``,
    ``layout`` and ``num_prefix_tokens`` are those of :class:`StyleLayer`.

    Shape:
        - Input: the dimensions in ``layout``, by default :math:`(B, C, H, W)`.
        - Output: the same.

    Example:
        >>> MixStyle(64, alpha=0.3)(torch.randn(8, 64, 14, 14)).shape
        torch.Size([8, 64, 14, 14])
    """

    def augment(self, features: Tensor) -> Tensor:
        partners, weight = self._sample_partners(features)
        if plan := find_plan("mixstyle", features, self._layout):
            return plan.restyle(features, self.eps, partners, weight)
        return self.restyle(
            features,
            lambda mean, std: (weight * (mean[partners] - mean), weight * (std[partners] - std)),
            detach_statistics=True,
        )


class EFDMix(_MixingLayer):
    r"""A style layer for exact feature distribution mixing (Zhang et al., CVPR 2022).

    In each channel, the :math:`i`-th smallest value moves towards the :math:`i`-th smallest value
    of a random partner in the batch. :math:`\langle \cdot \rangle` stops the gradient, and ties
    keep their order:

    .. math::
        z^*_{(i)} = z_{(i)} + (1 - \lambda) \big(\tilde z_{(i)} - \langle z_{(i)} \rangle\big)
        \qquad \lambda \sim \mathrm{Beta}(\alpha, \alpha)

    ``alpha`` is :math:`\alpha`, and ``eps`` has no effect. ``num_channels``, ``p``, ``layout`` and
    ``num_prefix_tokens`` are those of :class:`StyleLayer`.

    Shape:
        - Input: the dimensions in ``layout``, by default :math:`(B, C, H, W)`.
        - Output: the same.

    Example:
        >>> EFDMix(64)(torch.randn(8, 64, 14, 14)).shape
        torch.Size([8, 64, 14, 14])
    """

    def augment(self, features: Tensor) -> Tensor:
        partners, weight = self._sample_partners(features)
        layout, values = self._layout, promote_to_float32(features)
        rows = layout.to_channels_first(layout.positions(values)).flatten(2)
        ranked, order = rows.contiguous().sort(stable=True)
        changes = (ranked.index_select(0, partners) - ranked.detach()) * weight[..., None]
        changes = changes.scatter(2, order, changes)
        mixed = values.clone()
        positions = layout.to_channels_first(layout.positions(mixed))
        positions.add_(changes.view(positions.shape))
        return mixed.to(features.dtype)


@contextmanager
def mix_across_domains(model: nn.Module, domain_labels: Tensor | Sequence[int]) -> Iterator[None]:
    """Make each :class:`MixStyle` and :class:`EFDMix` in ``model`` pair different domains.

    Each sample's partner is drawn uniformly from the samples with another label, or from the whole
    batch if it has one domain. Backward may run after the context has ended.

    Args:
        model: a mixing layer, or a module that contains some.
        domain_labels: the index of each sample's domain, as integers of shape :math:`(B)`.

    Example:
        >>> layer, features = MixStyle(8, p=1.0), torch.randn(4, 8, 5, 5)
        >>> with mix_across_domains(layer, [0, 0, 1, 2]):
        ...     layer(features).shape
        torch.Size([4, 8, 5, 5])
    """
    labels = torch.as_tensor(domain_labels)
    check_shape("domain_labels", labels, ("B",))
    if labels.is_floating_point():
        raise TypeError(f"domain_labels must hold integers, got {labels.dtype}")
    previous_labels = {
        layer: layer._domain_labels for layer in model.modules() if isinstance(layer, _MixingLayer)
    }
    if not previous_labels:
        raise ValueError(f"model must contain a MixStyle or EFDMix, got {type(model).__name__}")
    try:
        for layer in previous_labels:
            layer._domain_labels = labels.long().contiguous()
        yield
    finally:
        for layer, previous in previous_labels.items():
            layer._domain_labels = previous
