"""Parts for classifiers that work in unseen domains and say "unknown" for unseen classes."""

from . import backbones, images, losses, openset, style, text, views
from ._checks import UNKNOWN
from .backbones import *
from .ema import EMATeacher
from .heads import BinaryUnknownNetwork, MultiBinaryHead
from .images import *
from .losses import *
from .openset import *
from .style import *
from .text import *
from .views import *

__version__ = "0.2.0"

__all__ = ["UNKNOWN", "BinaryUnknownNetwork", "EMATeacher", "MultiBinaryHead"]
__all__ += backbones.__all__
__all__ += images.__all__
__all__ += losses.__all__
__all__ += openset.__all__
__all__ += style.__all__
__all__ += text.__all__
__all__ += views.__all__
