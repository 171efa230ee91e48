"""Whole methods, composed of the public components: modules that return named losses."""

from .adaptation.adabn import AdaBN
from .adaptation.ati import ATI, ClassDistanceScore
from .adaptation.dan import DAN
from .adaptation.dann import DANN
from .adaptation.fitting import FeatureNormalization, OneVsOneHead
from .adaptation.froda import DFRODA, GroupLassoCoder, SubspaceHead
from .adaptation.kase import KASE, KASEOptions
from .adaptation.osbp import OSBP
from .adaptation.ovanet import OVANet
from .adaptation.recentring import FeatureShift
from .adaptation.source_unknowns import ConfidenceScore
from .base import Method
from .classifier import OpenSetClassifier, Prediction
from .erm import ERM
from .generalization.ada import ADA
from .generalization.adapter import ResidualAdapter
from .generalization.crossmatch import CrossMatch
from .generalization.debug import DEBUG, DEBUGOptions
from .generalization.l2d import L2D
from .generalization.onering import OneRing
from .pool import SyntheticPool
from .probe import Probe
from .training_data import FeatureView, TrainingData

__all__ = [
    "ADA",
    "ATI",
    "DAN",
    "DANN",
    "DEBUG",
    "DFRODA",
    "ERM",
    "KASE",
    "L2D",
    "OSBP",
    "AdaBN",
    "ClassDistanceScore",
    "ConfidenceScore",
    "CrossMatch",
    "DEBUGOptions",
    "FeatureNormalization",
    "FeatureShift",
    "FeatureView",
    "GroupLassoCoder",
    "KASEOptions",
    "Method",
    "OVANet",
    "OneRing",
    "OneVsOneHead",
    "OpenSetClassifier",
    "Prediction",
    "Probe",
    "ResidualAdapter",
    "SubspaceHead",
    "SyntheticPool",
    "TrainingData",
]
