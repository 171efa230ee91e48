"""Layers that change the style of features in training."""

from .base import StyleLayer
from .core import restyle
from .fused import set_fused_kernels
from .mixing import EFDMix, MixStyle, mix_across_domains
from .uncertainty import DSU, GlobalProbStyleAug

__all__ = [
    "DSU",
    "EFDMix",
    "GlobalProbStyleAug",
    "MixStyle",
    "StyleLayer",
    "mix_across_domains",
    "restyle",
    "set_fused_kernels",
]
