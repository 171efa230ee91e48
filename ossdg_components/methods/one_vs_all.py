"""The parts that the baselines with a one-vs-all head share."""

import math

from torch import Tensor

from ..heads import MultiBinaryHead
from ..openset import entropy_score
from .classifier import OpenSetClassifier


def build_binary_head(classifier: OpenSetClassifier, in_features: int) -> MultiBinaryHead:
    """Return a one-vs-all head. If the classifier's score is "ova", that score reads it."""
    if classifier.score != "ova":
        return MultiBinaryHead(in_features, classifier.num_classes)
    classifier.set_score("ova")  # the method may have changed the head's width
    head: MultiBinaryHead = classifier.scorer
    return head


def compute_binary_entropies(binary_logits: Tensor) -> Tensor:
    """Return each class's entropy in nats, ``(B, K)``, from one-vs-all logits ``(B, 2, K)``."""
    return math.log(2) * entropy_score(binary_logits)
