"""The recipes that the adaptation baselines share."""

from ..presets import Overrides
from .kase import KASE

# Derived from KASE's, so that every method gets the same backbone and the same budget. Each method
# sets its own learning rate, by the search that docs/adaptation_results.md describes.
QUICK: Overrides = {
    name: value for name, value in KASE.presets["quick"].items() if name not in ("kase", "lr")
}
PAPER: Overrides = {
    "backbone": "resnet50.tv_in1k",
    "steps": 10_000,
    "balanced": False,
    "backbone_lr_scale": 0.1,
    "crop": 0.75,
    "validations": 20,
    "keep": "last",
    "threshold": 0.5,
    "precision": "32-true",
}
FROZEN_PAPER: Overrides = PAPER | {"frozen_stages": "all", "crop": 1.0}
UNKNOWN_CLASS: Overrides = {"score": "unknown_class"}
