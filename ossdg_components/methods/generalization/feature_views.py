"""DEBUG's views as functions of one image, so that a frozen encoder's features can be cached."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Literal, Self

import torch
from torch import Tensor, nn

from ...backbones import TimmEncoder, insert_style_aug, remove_style_aug, style_aug_layers
from ...style.base import StyleLayer
from ...views.background import suppress_background
from ...views.edges import EdgeMap
from ...views.saliency_masks import compute_saliency_masks

type PixelRange = tuple[Tensor, Tensor]

# The deviations of the noise on a channel's mean and deviation, as multiples of its deviation.
_MEAN_NOISE, _STD_NOISE = 0.3, 0.15


def _compute_checksum(tensors: Iterable[Tensor]) -> int:
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(tensor.cpu().contiguous().numpy().data, checksum)
    return checksum


class _SeededStyle(StyleLayer):
    """GPSA's perturbation, scaled by each image's own statistics and drawn from its own seed."""

    seeds: Sequence[int] = ()

    def augment(self, features: Tensor) -> Tensor:
        generators = (torch.Generator().manual_seed(seed) for seed in self.seeds)
        samples = [torch.randn(2, self.num_channels, generator=each) for each in generators]
        mean_noise, std_noise = torch.stack(samples, 1).to(features.device)
        return self.restyle(
            features, lambda _, std: (_MEAN_NOISE * std * mean_noise, _STD_NOISE * std * std_noise)
        )


class StyledView:
    """The features under style noise that is seeded by the image's pixels and by ``draw``.

    Use it as a context: its first call inserts layers into the encoder, and the exit removes them.
    """

    def __init__(self, pixel_range: PixelRange, sites: Sequence[str] | None, draw: int = 0) -> None:
        self.pixel_range, self.sites, self.draw = pixel_range, sites, draw
        self.fingerprint = repr(("styled", _MEAN_NOISE, _STD_NOISE, sites, draw))
        self._layers: dict[nn.Module, list[StyleLayer]] = {}
        self._input_layer = _SeededStyle(3, p=1.0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._layers:
            remove_style_aug(self._layers.popitem()[0])

    def __call__(self, encoder: TimmEncoder, images: Tensor) -> Tensor:
        if encoder.model not in self._layers:
            self._layers[encoder.model] = self._insert_layers(encoder.model, images[:1])
        black, white = self.pixel_range
        pixels = ((images - black) * (255 / (white - black))).round().clamp(0, 255).byte()
        seeds = [_compute_checksum([image]) for image in pixels.cpu()]
        layers = self._layers[encoder.model]
        for index, layer in enumerate(layers, self.draw * len(layers)):
            vars(layer.train())["seeds"] = [seed + index for seed in seeds]
        pooled: Tensor = encoder(
            layers[0](images) if self._input_layer in layers else images
        ).pooled
        for layer in layers:
            layer.eval()
        return pooled

    def _insert_layers(self, model: nn.Module, example: Tensor) -> list[StyleLayer]:
        try:
            insert_style_aug(model, self.sites, layer=_SeededStyle, example_input=example, p=1.0)
        except ValueError:
            if self.sites is not None:
                raise
            return [self._input_layer]  # the model has no default site, so its input is styled
        return list(style_aug_layers(model).values())


class SuppressedView:
    """The features without the background, which a first pass finds in the patch features."""

    fingerprint = "suppressed"

    def __call__(self, encoder: TimmEncoder, images: Tensor) -> Tensor:
        masks = compute_saliency_masks(encoder(images).spatial, images.shape[2:])
        pooled: Tensor = encoder(suppress_background(images, masks)).pooled
        return pooled


class EdgeView:
    """The features of the edge map."""

    def __init__(
        self, pixel_range: PixelRange, detector: Literal["sobel", "canny"] | nn.Module = "sobel"
    ) -> None:
        black, white = (bound.flatten() for bound in pixel_range)
        std = 1 / (white - black)
        self.edge_map = EdgeMap(detector, mean=(-black * std).tolist(), std=std.tolist())
        weights_checksum = _compute_checksum(self.edge_map.state_dict().values())
        self.fingerprint = repr((self.edge_map, weights_checksum))

    def __call__(self, encoder: TimmEncoder, images: Tensor) -> Tensor:
        pooled: Tensor = encoder(self.edge_map.to(images.device)(images)).pooled
        return pooled
