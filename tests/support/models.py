"""Tiny real architectures, and helpers that run them."""

import timm
import torch
from torch import nn

from ossdg_components import style_aug_layers

TINY_MODELS = {
    "resnet": ("resnet10t", {"channels": (8, 8, 16, 16), "stem_width": 8, "zero_init_last": False}),
    "convnext": (
        "convnext_atto",
        {"dims": (8, 8, 16, 16), "depths": (1, 1, 1, 1), "ls_init_value": 1},
    ),
    "efficientnet": ("test_efficientnet", {}),
    "vit": ("vit_tiny_patch16_224", {"img_size": 64, "embed_dim": 12, "depth": 4, "reg_tokens": 2}),
    "swin": (
        "swin_tiny_patch4_window7_224",
        {"img_size": 64, "embed_dim": 6, "depths": (1, 1, 1, 1), "window_size": 2},
    ),
}


def build_tiny_model(family, **options):
    name, shape = TINY_MODELS[family]
    overlay = {"input_size": (3, 64, 64)}
    return timm.create_model(
        name, pretrained_cfg_overlay=overlay, **{"num_classes": 3, **shape, **options}
    )


def sample_images(batch=4, channels=3, size=64):
    return torch.randn(batch, channels, size, size) + torch.randn(batch, channels, 1, 1)


def get_gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


class Block(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 3, 2, 1)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, x):
        return self.norm(self.conv(x)).tanh()


class OwnModel(nn.Module):
    """A user's network. ``run`` stands for whatever calls a block, such as a checkpoint."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(3, 4), Block(4, 6)])
        self.spare = Block(6, 6)
        self.head = nn.Linear(6, 3)
        self.run = None

    def forward(self, x):
        for block in self.blocks:
            x = self.run(block, x) if self.run else block(x)
        return self.head(x.square().mean((2, 3)))


def were_all_layers_applied(model, *inputs, **options):
    """Run one training pass, and return whether it updated every GPSA layer's variances."""
    model.train()(*inputs, **options)
    layers = style_aug_layers(model).values()
    return bool(layers) and all(layer.running_variances.any() for layer in layers)


def is_deterministic(model, inputs):
    return torch.equal(model(inputs), model(inputs))
