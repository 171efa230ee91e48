"""The style layers' equations, slowly and in float64, and helpers to compare layers with them."""

import torch

from ossdg_components import DSU, EFDMix, GlobalProbStyleAug, MixStyle


def compute_moments(z, eps=1e-6):
    mean, std = (torch.zeros(z.shape[:2], dtype=torch.float64) for _ in range(2))
    for b in range(z.shape[0]):
        for c in range(z.shape[1]):
            values = z[b, c].double().flatten()
            center = values.sum() / len(values)
            mean[b, c] = center
            std[b, c] = (((values - center) ** 2).sum() / len(values) + eps).sqrt()
    return mean, std


def compute_batch_variance(values):
    return ((values - values.sum(0) / len(values)) ** 2).sum(0) / len(values)


def apply_style(z, mean, std, new_mean, new_std):
    mean, std, new_mean, new_std = (t[:, :, None] for t in (mean, std, new_mean, new_std))
    return (new_std * (z.double().flatten(2) - mean) / std + new_mean).view(z.shape)


def sample_noise(z):
    torch.rand((), dtype=torch.float64)  # the sample that decides whether the layer is applied
    return torch.randn(2, *z.shape[:2]).double()


def sample_partners(z, alpha=0.1):
    torch.rand((), dtype=torch.float64)
    partners = torch.randperm(len(z))
    own_weight = torch.distributions.Beta(*torch.full((2, len(z), 1), alpha)).sample()
    return partners, 1 - (1 - own_weight).double()


def apply_gpsa(z, running=(0, 0), decay=0.8):
    """Return the output and the new running variances."""
    noise, (mean, std) = sample_noise(z), compute_moments(z)
    u_mean = decay * running[0] + (1 - decay) * compute_batch_variance(mean).detach()
    u_std = decay * running[1] + (1 - decay) * compute_batch_variance(std).detach()
    new_style = mean + noise[0] * u_mean.sqrt(), std + noise[1] * u_std.sqrt()
    return apply_style(z, mean, std, *new_style), torch.stack((u_mean, u_std))


def apply_dsu(z):
    noise, (mean, std) = sample_noise(z), compute_moments(z)
    new_mean = mean + noise[0] * (compute_batch_variance(mean) + 1e-6).sqrt()
    new_std = std + noise[1] * (compute_batch_variance(std) + 1e-6).sqrt()
    return apply_style(z, mean, std, new_mean, new_std)


def apply_mixstyle(z):
    (partners, weight), (mean, std) = sample_partners(z), compute_moments(z.detach())
    new_style = (weight * moment + (1 - weight) * moment[partners] for moment in (mean, std))
    return apply_style(z, mean, std, *new_style)


def apply_efdmix(z):
    (partners, weight), rows = sample_partners(z), z.double().flatten(2)
    mixed = rows.clone()
    for b in range(z.shape[0]):
        for c in range(z.shape[1]):
            partner_values = sorted(rows[partners[b], c])
            order = sorted(range(rows.shape[2]), key=lambda i: rows[b, c, i].item())
            for rank, i in enumerate(order):
                change = (1 - weight[b, 0]) * (partner_values[rank] - rows[b, c, i].detach())
                mixed[b, c, i] = rows[b, c, i] + change
    return mixed.view(z.shape)


REFERENCES = {
    GlobalProbStyleAug: lambda z: apply_gpsa(z)[0],
    DSU: apply_dsu,
    MixStyle: apply_mixstyle,
    EFDMix: apply_efdmix,
}


def make_features(*shape, dtype=torch.float64):
    """Return channels-first features in which each sample has its own style."""
    scale, offset = torch.rand(2, *shape[:2], *[1] * (len(shape) - 2), dtype=dtype) * 2 + 0.5
    return torch.randn(shape, dtype=dtype) * scale + offset


def run_with_gradient(function, z, seed=1):
    """Return the output and the input's gradient, for a fixed output gradient."""
    z = z.detach().requires_grad_()
    torch.manual_seed(seed)
    output = function(z)
    # Exact in bfloat16, so that every dtype gets the same output gradient.
    weights = torch.arange(output.numel()).view(output.shape).sin().bfloat16().to(output)
    return output, torch.autograd.grad(output, z, weights)[0]


def run_in_layout(function, maps, layout, prefix_count, is_channels_last):
    """Call ``function(z, layout=, num_prefix_tokens=)`` on ``maps`` (B, C, H, W), rearranged.

    ``is_channels_last`` sets the order in memory. The result has the shape of ``maps``.
    """
    z = {3: maps.flatten(2), 4: maps, 5: maps.unsqueeze(3)}[len(layout)]
    z = torch.cat((3 * z[:, :, :prefix_count], z), 2)
    order = ["N", "C", *(letter for letter in layout if letter not in "NC")]
    dims = [layout.index(letter) for letter in order]
    if not is_channels_last:
        z = z.contiguous().movedim(list(range(len(dims))), dims)
    elif layout.endswith("C"):
        z = z.movedim(list(range(len(dims))), dims).contiguous()
    else:
        z = z.movedim(1, -1).contiguous().movedim(-1, 1)
    output = function(z, layout=layout, num_prefix_tokens=prefix_count)
    assert output.dtype == z.dtype
    assert output.squeeze().stride() == z.squeeze().stride()
    output.mul_(1)  # as an in-place ReLU may
    output, z = output.permute(dims), z.permute(dims)
    # Zero, with a gradient of zero, only if the prefix tokens are unchanged.
    prefix_change = (output - z)[:, :, :prefix_count].sum()
    return (output[:, :, prefix_count:] + prefix_change).reshape(maps.shape)
