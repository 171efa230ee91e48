"""Layers that add Gaussian noise to a sample's style: GPSA and DSU."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._checks import check_fraction, check_not_negative, is_readable_without_sync
from .._torch_compat import is_functorch_active
from .base import OptionChecks, StyleLayer
from .core import restyle_broadcast
from .fused import find_plan
from .layout import LayoutName

_MAX_VAR_ELEMENTS = 512  # above this, torch.var is slower on a CPU than its formula


def _compute_batch_variances(statistics: Tensor) -> Tensor:
    """DEBUG Eq. 4 and 5: map statistics (2, B, C) to their variances (2, C)."""
    if statistics.is_cpu and (
        torch.compiler.is_compiling() or statistics.numel() > _MAX_VAR_ELEMENTS
    ):
        return (statistics - statistics.mean(1, keepdim=True)).square().mean(1)
    return statistics.var(1, correction=0)


class _UncertaintyLayer(StyleLayer):
    _OPTION_CHECKS: ClassVar[OptionChecks] = StyleLayer._OPTION_CHECKS | {
        "strength": check_not_negative
    }

    def __init__(
        self,
        num_channels: int,
        *,
        strength: float = 1.0,
        p: float = 0.5,
        eps: float = 1e-6,
        layout: LayoutName = "NCHW",
        num_prefix_tokens: int = 0,
    ) -> None:
        super().__init__(
            num_channels, p=p, eps=eps, layout=layout, num_prefix_tokens=num_prefix_tokens
        )
        self.strength = strength

    def _sample_noise(self, features: Tensor) -> Tensor:
        """Return (2, B, C) noise. It is float32, so one seed gives one result in every dtype."""
        shape = 2, features.shape[self._layout.batch_dim], self.num_channels
        return torch.randn(shape, dtype=torch.float32, device=features.device)

    def _scale_noise(self, noise: Tensor, variances: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        """DEBUG Eq. 8 and 9: return both changes, with the shape and dtype of ``like``."""
        scales = variances.sqrt() if self.strength == 1 else variances.sqrt() * self.strength
        d_mean, d_std = (noise * scales.unsqueeze(1)).view(2, *like.shape).type_as(like).unbind()
        return d_mean, d_std

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", strength={self.strength}" if self.strength != 1 else "")


class GlobalProbStyleAug(_UncertaintyLayer):
    r"""Global probabilistic style augmentation (GPSA), the style layer of DEBUG (Eq. 2 to 10).

    It adds Gaussian noise to each sample's channel means :math:`\mu` and standard deviations
    :math:`\sigma`. The variance :math:`U` of that noise is a running average of
    :math:`\mathrm{Var}_b`, their variance within a batch:

    .. math::
        U_\mu \leftarrow \alpha U_\mu + (1 - \alpha) \mathrm{Var}_b(\mu) \qquad
        U_\sigma \leftarrow \alpha U_\sigma + (1 - \alpha) \mathrm{Var}_b(\sigma) \\
        z^* = \big(\sigma + s \xi_\sigma \sqrt{U_\sigma}\big) \frac{z - \mu}{\sigma}
               + \mu + s \xi_\mu \sqrt{U_\mu} \qquad \xi \sim \mathcal{N}(0, 1)

    Variances use the biased estimator. :math:`U` starts at zero, carries no gradient, and is
    updated before use when the layer is applied. A batch that contains inf or NaN leaves it
    unchanged. For successive batches of one sample, :math:`(\mu_t - \mu_{t-1})^2 / 2` replaces
    :math:`\mathrm{Var}_b(\mu)`, and likewise for :math:`\sigma`. In eval mode the layer returns its
    input.

    Args:
        num_channels: the number of channels, :math:`C`.
        decay: :math:`\alpha`, the weight on the old value.
        strength: :math:`s`, which scales the noise. The paper's is 1.
        p: the probability that a call applies the layer, to the whole batch.
        eps: a small value that is added to :math:`\sigma^2`.
        layout: the order of the input's dimensions, as in :class:`StyleLayer`.
        num_prefix_tokens: the number of leading class or register tokens, which are neither read
            nor changed.

    Attributes:
        running_variances: :math:`U_\mu` and :math:`U_\sigma` as a :math:`(2, C)` buffer. It stays
            float32 in a model cast to 16 bits.
        previous_statistics: :math:`\mu_{t-1}` and :math:`\sigma_{t-1}` as a :math:`(2, C)` buffer,
            or zeros unless the last batch had one sample. A state dict may omit it.

    Shape:
        - Input: the dimensions in ``layout``, by default :math:`(B, C, H, W)`.
        - Output: the same, in the input's dtype and memory format.

    Example:
        >>> layer, features = GlobalProbStyleAug(64, p=1.0), torch.randn(8, 64, 14, 14)
        >>> torch.equal(layer(features), features)
        False
        >>> torch.equal(layer.eval()(features), features)
        True
    """

    _OPTION_CHECKS: ClassVar[OptionChecks] = _UncertaintyLayer._OPTION_CHECKS | {
        "decay": check_fraction
    }
    running_variances: Tensor
    previous_statistics: Tensor

    def __init__(
        self,
        num_channels: int,
        *,
        decay: float = 0.8,
        strength: float = 1.0,
        p: float = 0.5,
        eps: float = 1e-6,
        layout: LayoutName = "NCHW",
        num_prefix_tokens: int = 0,
    ) -> None:
        super().__init__(
            num_channels,
            strength=strength,
            p=p,
            eps=eps,
            layout=layout,
            num_prefix_tokens=num_prefix_tokens,
        )
        self.decay = decay
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        self.register_buffer("running_variances", torch.zeros(2, num_channels, dtype=dtype))
        self.register_buffer("previous_statistics", torch.zeros(2, num_channels, dtype=dtype))

    def reset_parameters(self) -> None:
        """Set both buffers to zero, as is needed after ``to_empty``."""
        self.running_variances.zero_()
        self.previous_statistics.zero_()

    def augment(self, features: Tensor) -> Tensor:
        noise = self._sample_noise(features)
        buffers = self.running_variances, self.previous_statistics
        if plan := find_plan("gpsa", features, self._layout, *buffers):
            return plan.restyle(features, self.eps, noise, self.strength, *buffers, self.decay)

        def perturb(mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
            variances = self._update_variances(torch.stack((mean, std)).view_as(noise), *buffers)
            return self._scale_noise(noise, variances, mean)

        return restyle_broadcast(features, perturb, self._layout, self.eps, "normalization")

    def _update_variances(self, statistics: Tensor, running: Tensor, previous: Tensor) -> Tensor:
        """Update both buffers with ``statistics`` (2, B, C), and return the running variances."""
        if statistics.shape[1] > 1:
            estimate = _compute_batch_variances(statistics).type_as(running)
            if is_readable_without_sync(estimate):
                previous.zero_()
                is_finite = math.isfinite(estimate.sum())
                return running.lerp_(estimate, 1 - self.decay) if is_finite else running
            is_valid, latest = estimate.sum() < torch.inf, torch.zeros_like(previous)
        else:
            latest = statistics.squeeze(1).type_as(previous)
            estimate = (latest - previous).square() / 2
            total = estimate.sum()
            is_finite_sample = total < torch.inf  # false for NaN too
            # A repeated sample gives no estimate. A real deviation is positive, unlike the zeros.
            is_valid = is_finite_sample & (total > 0) & (previous[1, 0] > 0)
            latest = torch.where(is_finite_sample, latest, previous)
        # Not lerp, which would be compiled again for each value of a scheduled decay.
        updated = torch.where(is_valid, running + (estimate - running) * (1 - self.decay), running)
        if not is_functorch_active():  # under vmap the new values have an extra dimension
            running.copy_(updated)
            previous.copy_(latest)
        return updated

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if (running := state_dict.get(f"{prefix}running_variances")) is not None:
            state_dict.setdefault(f"{prefix}previous_statistics", torch.zeros_like(running))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, decay={self.decay}"


class DSU(_UncertaintyLayer):
    r"""The style layer of "domain shifts with uncertainty" (Li et al., ICLR 2022).

    It is :class:`GlobalProbStyleAug` with the variances of the current batch,
    :math:`\mathrm{Var}_b`, instead of their running average:

    .. math::
        z^* = \big(\sigma + s \xi_\sigma \sqrt{\mathrm{Var}_b(\sigma) + \epsilon}\big)
              \frac{z - \mu}{\sigma} + \mu + s \xi_\mu \sqrt{\mathrm{Var}_b(\mu) + \epsilon}

    Variances use the biased estimator, and gradients flow through them. A batch of one sample has
    no variance, so it is almost unchanged. ``strength`` is :math:`s`. ``num_channels``, ``p``,
    ``eps``, ``layout`` and ``num_prefix_tokens`` are those of :class:`StyleLayer`.

    Shape:
        - Input: the dimensions in ``layout``, by default :math:`(B, C, H, W)`.
        - Output: the same.

    Example:
        >>> DSU(64)(torch.randn(8, 64, 14, 14)).shape
        torch.Size([8, 64, 14, 14])
    """

    def augment(self, features: Tensor) -> Tensor:
        noise = self._sample_noise(features)
        if plan := find_plan("dsu", features, self._layout):
            return plan.restyle(features, self.eps, noise, self.strength)

        def perturb(mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
            variances = _compute_batch_variances(torch.stack((mean, std)).view_as(noise))
            return self._scale_noise(noise, variances + self.eps, mean)

        return restyle_broadcast(features, perturb, self._layout, self.eps, "full")
