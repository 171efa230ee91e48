"""Train a small U-Net with and without GPSA, and score both under a change of style.

The images are generated: a disc, a square and a cross on a noisy background. The test styles
change contrast and colour, and leave the masks as they are. The score is the mean IoU.

python examples/segmentation.py --steps 400 --seeds 0 1 2
"""

import argparse
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import ossdg_components as oc

IMAGE_SIZE, CLASS_COUNT = 32, 4
STYLES = {  # the gain and the offset of each colour channel
    "source": ((1.0, 1.0, 1.0), (0.0, 0.0, 0.0)),
    "haze": ((0.5, 0.5, 0.5), (0.4, 0.4, 0.4)),
    "dusk": ((0.6, 0.5, 0.7), (-0.1, -0.2, 0.0)),
}


def generate_batch(batch_size: int, style: str) -> tuple[Tensor, Tensor]:
    """Return images (B, 3, H, W) and their class masks (B, H, W)."""
    coordinates = torch.arange(IMAGE_SIZE)
    masks = torch.zeros(batch_size, IMAGE_SIZE, IMAGE_SIZE, dtype=torch.long)
    images = 0.4 * torch.rand(batch_size, 3, 1, 1)
    for label in range(1, CLASS_COUNT):
        row, column = torch.randint(5, IMAGE_SIZE - 5, (2, batch_size, 1, 1))
        dy, dx = (coordinates[:, None] - row).abs(), (coordinates - column).abs()
        shapes = dy.square() + dx.square() < 30, dy.maximum(dx) < 5, dy * dx + dy + dx < 8
        masks[shapes[label - 1]] = label
        images = images.where(
            ~shapes[label - 1][:, None], 0.5 + torch.rand(batch_size, 3, 1, 1) / 2
        )
    gain, offset = torch.tensor(STYLES[style])[..., None, None]
    return gain * (images + 0.05 * torch.randn_like(images)) + offset, masks


def build_block(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        pairs = list(pairwise((8, 16, 32, 32)))
        self.encoder = nn.ModuleList([build_block(3, 8, 1), *(build_block(*p, 2) for p in pairs)])
        self.decoder = nn.ModuleList(build_block(sum(pair), pair[0], 1) for pair in reversed(pairs))
        self.head = nn.Conv2d(8, CLASS_COUNT, 1)

    def forward(self, features: Tensor) -> Tensor:
        skips = [features := block(features) for block in self.encoder]
        for block, skip in zip(self.decoder, reversed(skips[:-1]), strict=True):
            features = block(torch.cat((F.interpolate(features, scale_factor=2), skip), 1))
        logits: Tensor = self.head(features)
        return logits


@torch.no_grad()
def compute_mean_iou(model: nn.Module, style: str) -> float:
    torch.manual_seed(1000)  # the same shapes for every model and style
    images, masks = generate_batch(256, style)
    predicted, expected = (F.one_hot(x, CLASS_COUNT) for x in (model(images).argmax(1), masks))
    intersection, union = (x.sum((0, 1, 2)) for x in (predicted & expected, predicted | expected))
    return float((intersection / union).mean())


def train_model(use_gpsa: bool, step_count: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = UNet()
    if use_gpsa:
        oc.insert_style_aug(model)  # after the encoder's first three stages
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    for _ in trange(step_count, leave=False, disable=None):
        images, masks = generate_batch(16, "source")
        optimizer.zero_grad()
        F.cross_entropy(model(images), masks).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A U-Net with and without GPSA")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    print("model  seed" + "".join(f"{style:>8}" for style in STYLES))
    for seed in args.seeds:
        for title in ("plain", "GPSA"):
            model = train_model(title == "GPSA", args.steps, seed)
            scores = "".join(f"{100 * compute_mean_iou(model, style):8.1f}" for style in STYLES)
            print(f"{title:7}{seed:4}{scores}", flush=True)
