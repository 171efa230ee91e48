"""Learned edge detectors for :class:`EdgeMap`."""

from itertools import pairwise
from os import PathLike
from pickle import UnpicklingError
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._constants import create_channel_constants

_DEXINED_BGR_MEAN = (103.939, 116.779, 123.68)


class _LearnedDetector(nn.Module):
    _hub_location: ClassVar[tuple[str, str]]

    @classmethod
    def pretrained(cls, file: str | PathLike[str] | None = None) -> Self:
        """Load the published weights from Hugging Face, or from a file. No code in it is run.

        Raises:
            ValueError: the download failed, or the file does not hold these weights.
        """
        from huggingface_hub import hf_hub_download

        repository, name = cls._hub_location
        try:
            file = file or hf_hub_download(repository, name)
        except Exception as error:  # the hub's errors share no base class
            raise ValueError(
                f"Cannot download {cls.__name__}'s weights ({type(error).__name__}). Pass a copy "
                f"of {name} from huggingface.co/{repository}, or use the detector 'sobel'."
            ) from error
        with torch.random.fork_rng(devices=[]):
            detector = cls()
        try:
            detector._get_checkpoint_module().load_state_dict(
                torch.load(file, "cpu", weights_only=True)
            )
        except (OSError, EOFError, RuntimeError, TypeError, UnpicklingError) as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(f"{file} must hold the weights of {name}: {reason}") from error
        return detector.eval()

    def _get_checkpoint_module(self) -> nn.Module:
        return self


class _HEDBlock(nn.Module):
    def __init__(self, in_channels: int, width: int, depth: int) -> None:
        super().__init__()
        widths = pairwise((in_channels, *[width] * depth))
        self.convs = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1) for pair in widths)
        self.projection = nn.Conv2d(width, 1, 1)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        for conv in self.convs:
            features = conv(features).relu_()
        return features, self.projection(features)


class HED(_LearnedDetector):
    r"""Holistically-nested edge detection (Xie and Tu, ICCV 2015), for use in :class:`EdgeMap`.

    It is the detector of DEBUG's paper. A VGG-16 gives a map of logits :math:`s_i` after each of
    its five blocks, and the edge strength is

    .. math:: e = \mathrm{sigmoid}\Big(\frac15 \sum_i \mathrm{resize}(s_i)\Big)

    ``HED.pretrained()`` loads ``ControlNetHED.pth`` from ``lllyasviel/Annotators``.

    Shape:
        - Input: RGB :math:`(B, 3, H, W)` or grey :math:`(B, 1, H, W)` in :math:`[0, 1]`, at least
          16 pixels on a side.
        - Output: strengths :math:`(B, 1, H, W)`.

    Example:
        >>> HED()(torch.rand(1, 3, 32, 32)).shape
        torch.Size([1, 1, 32, 32])
    """

    _hub_location = ("lllyasviel/Annotators", "ControlNetHED.pth")

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.Parameter(torch.zeros(1, 3, 1, 1))
        shapes = ((3, 64, 2), (64, 128, 2), (128, 256, 3), (256, 512, 3), (512, 512, 3))
        for number, shape in enumerate(shapes, 1):
            self.add_module(f"block{number}", _HEDBlock(*shape))

    def forward(self, pixels: Tensor) -> Tensor:
        features, side_logits = pixels * 255 - self.norm, []
        for index, block in enumerate(self.children()):
            features, side = block(F.max_pool2d(features, 2) if index else features)
            side_logits.append(F.interpolate(side, pixels.shape[2:], mode="bilinear"))
        return torch.stack(side_logits).mean(0).sigmoid()


class DexiNed(_LearnedDetector):
    """The edge detector DexiNed (Soria et al., WACV 2020), for use in :class:`EdgeMap`.

    It is kornia's network, with the input scaling that the weights were trained on.

    ``DexiNed.pretrained()`` loads ``DexiNed_BIPED_10.pth`` from ``kornia/dexined``.

    Shape:
        - Input: RGB :math:`(B, 3, H, W)` or grey :math:`(B, 1, H, W)` in :math:`[0, 1]`.
        - Output: strengths :math:`(B, 1, H, W)`.

    Example:
        >>> DexiNed().eval()(torch.rand(1, 3, 32, 32)).shape
        torch.Size([1, 1, 32, 32])
    """

    _hub_location = ("kornia/dexined", "DexiNed_BIPED_10.pth")

    def __init__(self) -> None:
        from kornia.models import dexined

        super().__init__()
        self.network = dexined.DexiNed(pretrained=False)

    def _get_checkpoint_module(self) -> nn.Module:
        return self.network

    def forward(self, pixels: Tensor) -> Tensor:
        height, width = pixels.shape[2:]
        padded = F.pad(pixels, (0, -width % 16, 0, -height % 16), mode="replicate")
        bgr_mean = create_channel_constants(_DEXINED_BGR_MEAN, pixels)
        logits: Tensor = self.network(padded.flip(1) * 255 - bgr_mean)
        return logits[..., :height, :width].sigmoid()
