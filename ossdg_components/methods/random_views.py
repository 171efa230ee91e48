"""Random views of a normalised batch, made on its device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._checks import disable_autocast


class RandomView(nn.Module):
    """Rotates, zooms, translates and mirrors each image independently, in one resampling.

    kornia's RandomAffine inverts its matrices, which synchronizes the device.
    """

    def __init__(
        self,
        *,
        rotation: float = 0.0,
        shift: float = 0.0,
        zoom: tuple[float, float] = (1.0, 1.0),
        mirror: bool = False,
        noise: float = 0.0,
    ) -> None:
        super().__init__()
        self.rotation, self.shift, self.zoom = math.radians(rotation), shift, zoom
        self.mirror, self.noise = mirror, noise

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        angle, scale, direction, *offsets = 2 * torch.rand(5, len(images), device=images.device) - 1
        smallest, largest = self.zoom
        zoom = smallest * (largest / smallest) ** ((scale + 1) / 2)
        cos, sin = (self.rotation * angle).cos() / zoom, (self.rotation * angle).sin() / zoom
        flip = torch.where(direction < 0, -1, 1) if self.mirror else 1
        x, y = (2 * self.shift * offset for offset in offsets)  # the grid spans -1 to 1
        matrices = torch.stack((flip * cos, -sin, x, flip * sin, cos, y), 1).view(-1, 2, 3)
        with disable_autocast(images):
            grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
            view = F.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)
        if self.noise:
            view.add_(torch.randn_like(view), alpha=self.noise)
        return torch.empty_like(images).copy_(view)


class WeakOrStrongView(nn.Module):
    """The substitutes for edge maps in DEBUG's Table XII."""

    def __init__(self, strong: bool) -> None:
        super().__init__()
        self.geometry, self.strong = RandomView(shift=0.1, zoom=(1.0, 1.4), mirror=True), strong

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        view: Tensor = self.geometry(images)
        if self.strong:
            from kornia.filters import gaussian_blur2d

            uniform, blur_level = torch.rand(2, len(images), 1, device=images.device)
            view = torch.where(uniform[..., None, None] < 0.5, view.mean(1, keepdim=True), view)
            with disable_autocast(images):
                view.copy_(gaussian_blur2d(view.float(), 9, (0.1 + 1.9 * blur_level).expand(-1, 2)))
        return view


class MixedBatch(nn.Module):
    """Replaces fractions of a shuffled batch by edge maps, and by randomly filtered images.

    One pass then serves every view, and BatchNorm sees them together. The filters are random
    convolutions (Xu et al., ICLR 2021), which give even a grey sketch colour and texture.
    """

    def __init__(self, edges: nn.Module, edge_fraction: float, filter_fraction: float) -> None:
        super().__init__()
        self.edges, self.edge_fraction, self.filter_fraction = edges, edge_fraction, filter_fraction

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        mixed, edge_end = images.clone(), round(self.edge_fraction * len(images))
        filter_end = round((self.edge_fraction + self.filter_fraction) * len(images))
        if edge_end:
            mixed[:edge_end] = self.edges(images[:edge_end])
        with disable_autocast(images):
            for index in range(edge_end, filter_end):
                size = 1 + 2 * (index % 3)
                kernel = torch.randn(3, 3, size, size, device=images.device)
                filtered = F.conv2d(images[index].float(), kernel, padding="same")
                centred = filtered - filtered.mean((1, 2), keepdim=True)
                mixed[index] = centred / (filtered.std() + 1e-5)
        return mixed
