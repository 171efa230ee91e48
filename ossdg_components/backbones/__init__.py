"""Finding sites in a backbone, inserting layers there, and reading its features."""

from .controls import style_aug_disabled, style_aug_layers
from .encoder import Features, TimmEncoder
from .freezing import freeze_stages
from .insertion import insert_style_aug, remove_style_aug
from .monitor import StyleAugMonitor
from .sites import FeatureSite
from .small import SmallConvNet
from .stages import feature_sites

__all__ = [
    "FeatureSite",
    "Features",
    "SmallConvNet",
    "StyleAugMonitor",
    "TimmEncoder",
    "feature_sites",
    "freeze_stages",
    "insert_style_aug",
    "remove_style_aug",
    "style_aug_disabled",
    "style_aug_layers",
]
