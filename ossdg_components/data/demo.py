"""Built-in data: handwritten digits in four styles, with true masks."""

from os import PathLike
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from .._extras import require_extra
from .order import seeded

DEMO_KNOWN = ("0", "1", "2", "3")
DEMO_SOURCE_UNKNOWN = ("4", "5", "6")
_SIZE = 32
DEMO_TARGETS = ("faded", "stained", "outline")


def write_demo_data(directory: str | PathLike[str]) -> Path:
    """Write 1,797 images of digits into ``directory``, and return its path.

    Each image is at ``<domain>/<digit>/<number>.png``.

    The digits are those of Alpaydin and Kaynak (UCI, CC BY 4.0), which come with scikit-learn.
    ``paper`` is the source, with the digits 0 to 6 in dark ink on tinted paper; its true masks are
    under ``masks/``. The targets ``faded``, ``stained`` and ``outline`` hold other samples of 0 to
    3, and the unseen 7 to 9. Needs the ``train`` extra.

    Example:
        >>> sorted(path.name for path in write_demo_data("digits").iterdir())
        ['faded', 'masks', 'outline', 'paper', 'stained']
    """
    with require_extra():
        from sklearn.datasets import load_digits

    root, digits = Path(directory).expanduser(), load_digits()
    small = F.pad(torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, (1, 1, 1, 1))
    ink = (F.interpolate(small, _SIZE, mode="bicubic") * 3 - 1).clamp(0, 1)
    with seeded(0):
        styles = {domain: _render_style(domain, ink) for domain in ("paper", *DEMO_TARGETS)}
    styles["masks"] = (F.max_pool2d(ink, 3, 1, 1) > 0.3).float().expand(-1, 3, -1, -1)
    for index, digit in enumerate(map(str, digits.target)):
        in_source = digit in DEMO_SOURCE_UNKNOWN or (digit in DEMO_KNOWN and index % 3 > 0)
        for domain in ("paper", "masks") if in_source else DEMO_TARGETS:
            path = root / domain / digit / f"{index:04}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            pixels = (styles[domain][index].clamp(0, 1) * 255).byte()
            Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(path)
    return root


def _render_style(domain: str, ink: Tensor) -> Tensor:
    def sample_colors(low: float, high: float, patches: int = 1) -> Tensor:
        coarse = torch.empty(len(ink), 3, patches, patches).uniform_(low, high)
        return F.interpolate(coarse, _SIZE, mode="bilinear")

    if domain == "paper":
        return torch.lerp(sample_colors(0.6, 1.0, 3), sample_colors(0.0, 0.4), ink)
    if domain == "faded":
        return torch.lerp(sample_colors(0.55, 0.7), sample_colors(0.3, 0.45), ink)
    if domain == "stained":
        return torch.lerp(sample_colors(0.15, 1.0, 7), sample_colors(0.0, 0.25), ink)
    outline = F.max_pool2d(ink, 3, 1, 1) - ink
    return torch.lerp(sample_colors(0.9, 1.0), sample_colors(0.0, 0.2), outline)
