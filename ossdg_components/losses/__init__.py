"""Losses of DEBUG, KASE and their baselines. The prediction is the first argument."""

from .balance import ClassBalanceLoss, class_balance_loss
from .consistency import EntropyWeightedConsistency, entropy_weighted_consistency
from .distillation import FeatureKDLoss, feature_kd_loss
from .known_aware import KnownAwareLoss, known_aware_loss
from .mmd import MKMMDLoss, mk_mmd_loss
from .one_vs_all import EdgeOVALoss, OVALoss, edge_ova_loss, ova_loss
from .reversal import GradientReversal, reverse_gradient
from .unknown_class import OneRingLoss, OSBPLoss, one_ring_loss, osbp_loss

__all__ = [
    "ClassBalanceLoss",
    "EdgeOVALoss",
    "EntropyWeightedConsistency",
    "FeatureKDLoss",
    "GradientReversal",
    "KnownAwareLoss",
    "MKMMDLoss",
    "OSBPLoss",
    "OVALoss",
    "OneRingLoss",
    "class_balance_loss",
    "edge_ova_loss",
    "entropy_weighted_consistency",
    "feature_kd_loss",
    "known_aware_loss",
    "mk_mmd_loss",
    "one_ring_loss",
    "osbp_loss",
    "ova_loss",
    "reverse_gradient",
]
