"""Fitting a trained classifier's score and threshold to its source images."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..._checks import UNKNOWN
from ...methods import OpenSetClassifier
from ...methods.generalization.feature_views import EdgeView
from ...openset import (
    CombinedScore,
    NameScore,
    calibrate_score,
    threshold_halfway,
    threshold_keeping,
)
from ..config.settings import Settings
from .inputs import Inputs

_MIDRANGE_ACCEPTANCE = 0.6
_THRESHOLD_RULES: dict[str, Callable[[Tensor], float]] = {
    "halfway": threshold_halfway,
    "keep": threshold_keeping,
    "midrange": lambda scores: max(0.5, threshold_keeping(scores, share=_MIDRANGE_ACCEPTANCE)),
}
_CHUNK_ROWS = 4096


@torch.no_grad()
def calibrate_predictor(
    predictor: OpenSetClassifier, inputs: Inputs, settings: Settings
) -> dict[str, Any]:
    """Fit the predictor's score, set its threshold, and return estimates from the source."""
    _attach_names(predictor, inputs)
    score, class_names, rule = predictor.unknown_score, inputs.class_names, settings.threshold
    features, logits, labels, (validation_count, image_count) = _encode_source(
        predictor, inputs, settings
    )
    score.cpu()
    if rule == "midrange" and (score.bounds != (0, 1) or score.reads == "features"):
        rule = None  # a method may have chosen a score on which 0.5 has no meaning
    if isinstance(rule, str):
        held_out, is_known = torch.arange(len(labels)) < validation_count, labels != UNKNOWN
        score_inputs = score.select_inputs(features, logits)
        score.fit(score_inputs[is_known & ~held_out], labels[is_known & ~held_out], class_names)
        scores = score(score_inputs[is_known & held_out])
        predictor.threshold = _THRESHOLD_RULES[rule](scores)
        estimates = {"known_rejected": (scores >= predictor.threshold).float().mean().item()}
    else:
        has_adapter = any(list(module.parameters()) for module in predictor.head_modules[:-1])
        is_untrained = settings.frozen and score.reads == "features" and not has_adapter
        calibration = calibrate_score(
            score,
            features,
            logits,
            labels,
            held_out=torch.arange(len(labels))
            < (image_count if is_untrained else validation_count),
            class_names=class_names,
            threshold=rule,
            seed=settings.seed,
        )
        predictor.threshold = calibration.threshold
        estimates = {k: v for k, v in vars(calibration).items() if k != "threshold"}
    score.to(inputs.device)
    return estimates


def _attach_names(predictor: OpenSetClassifier, inputs: Inputs) -> None:
    """Give the class names to a score that reads them, unless it already has some."""
    score = predictor.unknown_score
    slot = score.name_score if isinstance(score, CombinedScore) else score
    if not isinstance(slot, NameScore) or slot.names.numel():
        return
    names = inputs.build_name_score()
    # A bottleneck in the head leaves the text's space.
    width = score.get_arguments().get("num_features")
    if names is not None and width in (None, names.names.shape[1]):
        slot.load_state_dict(names.state_dict())


def _encode_source(
    predictor: OpenSetClassifier, inputs: Inputs, settings: Settings
) -> tuple[Tensor, Tensor, Tensor, tuple[int, int]]:
    """Return features, logits and labels, and the rows at which training and edge maps start."""
    split, score = inputs.split, predictor.unknown_score
    validation, training = (
        images.select(images.sample_indices(inputs.calibration_count, UNKNOWN))
        for images in (split.validation, split.training)
    )
    labels, edge_parts = [validation.labels, training.labels], []
    if settings.edge_maps and score.reads == "features":
        images = split.training.select(split.training.sample_indices(settings.edge_maps))
        edge_features = inputs.encode(images, EdgeView(inputs.pixel_range))
        # The edge maps are repeated until they weigh as much as the images.
        copy_count = round(len(training) / len(images))
        edge_parts, labels = [edge_features] * copy_count, labels + [images.labels] * copy_count
    all_labels = torch.cat(labels)
    chunks = (
        inputs.encode(images.select(range(len(images))[start : start + _CHUNK_ROWS]))
        for images in (validation, training)
        for start in range(0, len(images), _CHUNK_ROWS)
    )
    first_chunk = next(chunks)
    features, logits = predictor.compute_score_inputs(first_chunk[:1].to(inputs.device))
    features = torch.empty(len(all_labels), features.shape[1])
    reads_logits = not isinstance(score, CombinedScore)  # images times classes can be gigabytes
    logits = torch.zeros(len(all_labels) if reads_logits else 1, logits.shape[1])
    start = 0
    for chunk in chain([first_chunk], chunks, edge_parts):
        rows = slice(start, start := start + len(chunk))
        features[rows], chunk_logits = predictor.compute_score_inputs(chunk.to(inputs.device))
        if reads_logits:
            logits[rows] = chunk_logits
    starts = len(validation), len(validation) + len(training)
    return features, logits.expand(len(all_labels), -1), all_labels, starts
