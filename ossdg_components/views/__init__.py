"""Other views of an image: edge maps, foreground masks and suppressed backgrounds."""

from .ascent import generate_adversarial_images
from .background import suppress_background
from .clip_masks import ClipMasker
from .edges import EdgeMap
from .learned_edges import HED, DexiNed
from .mask_cache import MaskCache, Masker, load_mask
from .saliency_masks import SaliencyMasker
from .style_generator import StyleGenerator

__all__ = [
    "HED",
    "ClipMasker",
    "DexiNed",
    "EdgeMap",
    "MaskCache",
    "Masker",
    "SaliencyMasker",
    "StyleGenerator",
    "generate_adversarial_images",
    "load_mask",
    "suppress_background",
]
