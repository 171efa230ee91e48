"""EdgeMap beside the shortest kornia pipeline with the same output."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import kornia
import torch
from torch import Tensor

from ossdg_components import EdgeMap

from .timing import Bench, Row


def _compute_with_kornia(images: Tensor, detector: str, mean: Tensor, std: Tensor) -> Tensor:
    pixels = images * std + mean
    if detector == "canny":
        strength: Tensor = kornia.filters.canny(pixels)[1]
    else:
        strength = kornia.filters.sobel(kornia.color.rgb_to_grayscale(pixels), eps=0.0)
        strength = strength / strength.amax((1, 2, 3), keepdim=True).clamp_min(0.02)
    return ((1 - strength - mean) / std).contiguous(memory_format=torch.channels_last)


def measure_edges(bench: Bench) -> Iterator[Row]:
    sizes = bench.select_case(tiny=[(2, 16)], usual=[(2, 32), (16, 224)], unseen=[(6, 300)])
    for detector, (batch_size, size) in product(("sobel", "canny"), sizes):
        edge_map = EdgeMap(detector, mean=[0.5, 0.4, 0.3], std=[0.2] * 3)  # type: ignore[arg-type]
        # Smooth images: Canny's hysteresis needs many iterations on noise.
        images = torch.nn.functional.interpolate(
            torch.randn(batch_size, 3, 8, 8), size, mode="bicubic"
        )
        images = images.to(bench.device, memory_format=torch.channels_last)
        mean, std = edge_map.mean.to(bench.device), edge_map.std.to(bench.device)
        baseline = partial(_compute_with_kornia, images, detector, mean, std)
        torch.testing.assert_close(edge_map(images), baseline(), atol=1e-3, rtol=0)
        case = f"{detector}, {batch_size} x {size} px"
        yield from bench.compare("EdgeMap", case, partial(edge_map, images), kornia=baseline)
