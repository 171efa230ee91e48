"""The training recipes that methods share, so that they are compared on equal terms."""

from typing import Any

type Overrides = dict[str, Any]
"""Settings by name, as in a YAML file. A method's options are nested under its name."""

FROZEN_BACKBONE: Overrides = {
    "backbone": "vit_base_patch16_siglip_224.v2_webli",
    "frozen_stages": "all",
    "optimizer": "adam",
    "keep": "last",
    "backbone_lr_scale": 0.003,
}
_TUNED_RESNET: Overrides = {
    "crop": 0.6,
    "colour": 0.5,
    "batch_size": 16,
    "lr": 0.004,
    "backbone_lr_scale": 0.2,
    "min_epochs": 3,
}
SHARED_PRESETS: dict[str, Overrides] = {
    "best": FROZEN_BACKBONE
    | {"steps": 500, "min_epochs": 20, "batch_size": 64, "score": "combined"},
    "small": _TUNED_RESNET
    | {
        "image_size": 192,
        "distort": True,
        "steps": 300,
        "pretrained_norm_share": 0.6,
        "keep": "last",
        "score": "ridge",
        "edge_maps": 32,
    },
    "quick": _TUNED_RESNET
    | {"image_size": 112, "steps": 200, "pretrained_norm_share": 0.5, "keep": "loss"}
    # After a short fine-tuning, the calibrated threshold accepts most unknowns of a new domain.
    | {"threshold": "midrange"},
    "paper": {
        "lr_drops": [0.4, 0.8],
        "validations": 50,
        "balanced": False,
        "threshold": 0.5,
        "precision": "32-true",
    },
}
