"""A network for digits and other tiny images."""

from itertools import pairwise

from torch import Tensor, nn


class SmallConvNet(nn.Module):
    """A network of three convolutions for images of about 32 x 32 pixels, such as digits.

    Most of timm's models downsample such images too early. This one has the part of timm's
    interface that :class:`TimmEncoder` and :class:`EdgeMap` use. It expects images normalised with
    a mean and a standard deviation of 0.5, and has no classification head and no pretrained
    weights.

    Shape:
        - Input: :math:`(B, 3, H, W)`.
        - Output: :math:`(B, 128)`.

    Example:
        >>> SmallConvNet()(torch.randn(2, 3, 32, 32)).shape
        torch.Size([2, 128])
    """

    def __init__(self) -> None:
        super().__init__()
        self.image_size = 32
        self.pretrained_cfg = {"input_size": (3, 32, 32), "mean": (0.5,) * 3, "std": (0.5,) * 3}
        self.stages = nn.Sequential(
            *(
                nn.Sequential(
                    nn.Conv2d(in_channels, out_channels, 5, stride=2, padding=2, bias=False),
                    nn.BatchNorm2d(out_channels),
                    nn.ReLU(inplace=True),
                )
                for in_channels, out_channels in pairwise((3, 24, 48, 64))
            )
        )
        self.pool = nn.Sequential(
            nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(64 * 4 * 4, 128), nn.ReLU()
        )

    def forward_features(self, images: Tensor) -> Tensor:
        features: Tensor = self.stages(images)
        return features

    def forward_head(self, features: Tensor, pre_logits: bool = True) -> Tensor:
        pooled: Tensor = self.pool(features)
        return pooled

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))
