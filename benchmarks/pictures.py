"""Made-up photographs, so that the benchmarks need no data."""

from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image


def write_jpegs(directory: Path, count: int, size: tuple[int, int]) -> list[str]:
    """Write JPEGs in four class directories. Their grain makes them about as large as real ones."""
    paths = []
    for number in range(count):
        smooth = F.interpolate(torch.rand(1, 3, 12, 12), size, mode="bicubic")[0]
        pixels = (smooth + 0.04 * torch.randn(size)).clamp(0, 1).mul(255).byte()
        path = directory / ("cat", "dog", "fox", "hen")[number % 4] / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(path, quality=85)
        paths.append(str(path))
    return paths
