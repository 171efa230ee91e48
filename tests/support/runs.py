"""Tiny training runs."""

import torch.nn.functional as F
from torch.testing import assert_close

from ossdg_components.methods import Method

TINY_SETTINGS = {
    "preset": "quick",
    "frozen_stages": 0,
    "backbone": "small",
    "pretrained": False,
    "image_size": 32,
    "steps": 6,
    "batch_size": 8,
    "validations": 3,
    "lr": 0.02,
    "backbone_lr_scale": 1.0,
    "crop": 0.9,
    "colour": 0.0,
    "accelerator": "cpu",
    "precision": "32-true",
}
TINY_FLAGS = [f"--{name}={value}" for name, value in TINY_SETTINGS.items()] + ["--masks=none"]


class Plain(Method):
    def forward(self, images, labels):
        return {"ce": F.cross_entropy(self.classifier(images).logits, labels)}


def assert_same_run(first, second):
    assert_close(first.classifier.state_dict(), second.classifier.state_dict(), atol=0, rtol=0)
    assert first.history == second.history
    assert first.classifier.threshold == second.classifier.threshold
