"""Unknown scores, their calibration, the class-or-unknown decision, and metrics."""

from .base import Score
from .calibration import Calibration, calibrate_score
from .combined import CombinedScore
from .discriminant import fit_linear_head
from .distances import NeighbourScore, PrototypeScore
from .logit_scores import (
    BinaryScore,
    EnergyScore,
    EntropyScore,
    MaxLogitScore,
    MaxSoftmaxScore,
    OVAScore,
)
from .mahalanobis import MahalanobisScore
from .metrics import OpenSetMetrics, open_set_metrics
from .names import NameScore
from .openmax import OpenMaxScore
from .ranking import auroc, fpr95, oscr, oscr_curve
from .ridge import RidgeScore
from .scores import (
    energy_score,
    entropy_score,
    max_logit_score,
    max_softmax_score,
    ova_score,
    predict_open_set,
)
from .thresholds import threshold_between, threshold_halfway, threshold_keeping
from .unknown_class import UnknownClassScore

__all__ = [
    "BinaryScore",
    "Calibration",
    "CombinedScore",
    "EnergyScore",
    "EntropyScore",
    "MahalanobisScore",
    "MaxLogitScore",
    "MaxSoftmaxScore",
    "NameScore",
    "NeighbourScore",
    "OVAScore",
    "OpenMaxScore",
    "OpenSetMetrics",
    "PrototypeScore",
    "RidgeScore",
    "Score",
    "UnknownClassScore",
    "auroc",
    "calibrate_score",
    "energy_score",
    "entropy_score",
    "fit_linear_head",
    "fpr95",
    "max_logit_score",
    "max_softmax_score",
    "open_set_metrics",
    "oscr",
    "oscr_curve",
    "ova_score",
    "predict_open_set",
    "threshold_between",
    "threshold_halfway",
    "threshold_keeping",
]
