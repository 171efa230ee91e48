"""The style layers' equations, with one operation for each symbol."""

import torch
from torch import Tensor, nn


class Layer(nn.Module):
    """Takes (B, C, *positions) or, if ``has_tokens``, (B, L, C) without prefix tokens."""

    running: Tensor

    def __init__(self, channels: int, p: float = 1.0, *, has_tokens: bool = False) -> None:
        super().__init__()
        self.p = p
        self.has_tokens = has_tokens
        self.register_buffer("running", torch.zeros(2, channels))

    def forward(self, z: Tensor) -> Tensor:
        if self.p < 1 and torch.rand(()) >= self.p:
            return z
        return self.augment(z)

    def augment(self, z: Tensor) -> Tensor:
        position_dims = (1,) if self.has_tokens else tuple(range(2, z.dim()))
        mean = z.mean(position_dims, keepdim=True)
        std = (z.var(position_dims, correction=0, keepdim=True) + 1e-6).sqrt()
        mean, std, beta, gamma = self.sample_style(mean, std)
        return (z - mean) / std * gamma + beta

    def sample_style(self, mean: Tensor, std: Tensor) -> tuple[Tensor, ...]:
        """Return the moments to normalize with, then the new moments."""
        raise NotImplementedError


class GPSA(Layer):
    def sample_style(self, mean: Tensor, std: Tensor) -> tuple[Tensor, ...]:
        with torch.no_grad():
            self.running.lerp_(torch.stack((mean, std)).var(1, correction=0).flatten(1), 0.2)
        scales = self.running.sqrt().view(2, *mean.shape[1:])
        beta = mean + torch.randn_like(mean) * scales[0]
        return mean, std, beta, std + torch.randn_like(std) * scales[1]


class DSU(Layer):
    def sample_style(self, mean: Tensor, std: Tensor) -> tuple[Tensor, ...]:
        beta, gamma = (
            moment + torch.randn_like(moment) * (moment.var(0, correction=0) + 1e-6).sqrt()
            for moment in (mean, std)
        )
        return mean, std, beta, gamma


def _sample_partners(z: Tensor) -> tuple[Tensor, Tensor]:
    weight = torch.distributions.Beta(0.1, 0.1).sample((len(z), *[1] * (z.dim() - 1)))
    return torch.randperm(len(z), device=z.device), weight.to(z)


class MixStyle(Layer):
    def sample_style(self, mean: Tensor, std: Tensor) -> tuple[Tensor, ...]:
        mean, std, (partners, weight) = mean.detach(), std.detach(), _sample_partners(mean)
        beta, gamma = (weight * moment + (1 - weight) * moment[partners] for moment in (mean, std))
        return mean, std, beta, gamma


class EFDMix(Layer):
    def augment(self, z: Tensor) -> Tensor:
        rows, dim = (z, 1) if self.has_tokens else (z.flatten(2), 2)
        partners, weight = _sample_partners(rows)
        ranked, order = rows.sort(dim=dim, stable=True)
        matched = ranked[partners].gather(dim, order.argsort(dim))
        return (rows + (1 - weight) * (matched - rows.detach())).view_as(z)
