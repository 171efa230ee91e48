"""The built-in unknown scores, by name."""

from inspect import signature

from .. import openset
from .._checks import check_choice
from ..openset import Score

SCORES: dict[str, type[Score]] = {
    "combined": openset.CombinedScore,
    "entropy": openset.EntropyScore,
    "max_softmax": openset.MaxSoftmaxScore,
    "max_logit": openset.MaxLogitScore,
    "energy": openset.EnergyScore,
    "ova": openset.OVAScore,
    "binary": openset.BinaryScore,
    "unknown_class": openset.UnknownClassScore,
    "openmax": openset.OpenMaxScore,
    "prototype": openset.PrototypeScore,
    "neighbour": openset.NeighbourScore,
    "ridge": openset.RidgeScore,
    "mahalanobis": openset.MahalanobisScore,
    "names": openset.NameScore,
}


def build_score(
    name: str,
    num_features: int,
    num_classes: int,
    *,
    relative: bool = True,
    num_texture_features: int = 0,
) -> Score:
    """Construct the score ``name`` with those of the arguments below that its class takes."""
    check_choice("score", name, SCORES)
    # Without relative, no threshold on a distance carries over to a new domain.
    arguments = {"num_features": num_features, "num_classes": num_classes, "relative": relative}
    arguments["num_texture_features"] = num_texture_features
    parameters = signature(SCORES[name]).parameters
    return SCORES[name](**{key: value for key, value in arguments.items() if key in parameters})


def get_score_name(score: Score) -> str:
    """Return the name of a built-in score, or the class name of any other."""
    names = {score_class: name for name, score_class in SCORES.items()}
    return names.get(type(score), type(score).__name__)
