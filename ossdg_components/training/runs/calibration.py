"""Setting a finished run's threshold from the user's own images."""

import heapq
import math
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..._checks import UNKNOWN
from ...data import DataSource, ImageSet, find_images, read_labelled
from ...data.inspection import map_checked
from ...images.decoding import hash_image
from ...openset import threshold_between
from ...openset.metrics import percent
from ..reports.evaluation import Evaluation, evaluate_images, select_images
from ..reports.tradeoff import compute_tradeoff

if TYPE_CHECKING:
    from .run import Run

_DEFAULT_ACCEPTANCE = 0.95
_LISTED_ACCEPTANCES = (0.5, 0.8, 0.9, 0.95, 0.99)
_MIN_GROUP_SIZE = 10
_DIGEST_COUNT, _DIGEST_LENGTH = 128, 12
_MARGIN = 1e-4  # above the highest score; float32 results differ by less between machines


@dataclass(frozen=True)
class ThresholdCalibration:
    """The result of :meth:`Run.calibrate`. ``str()`` formats the trade-off as a table in percent.

    Example:
        >>> result = load_run("runs/digits").calibrate("digits/faded")
        >>> result.known_count, result.unknown_count, result.acceptance
        (227, 533, None)
        >>> list(result.tradeoff[0])
        ['threshold', 'acceptance', 'acc_known', 'acc_unknown', 'h_score']
    """

    threshold: float
    """The new threshold. Images that score at least this are unknown."""
    previous_threshold: float
    """The threshold before the calibration."""
    acceptance: float | None
    """The requested fraction of known images, or ``None`` if the h-score was maximised."""
    known_count: int
    """The number of calibration images of known classes."""
    unknown_count: int
    """The number of calibration images of unknown classes."""
    tradeoff: tuple[dict[str, float | None], ...]
    """The metrics on the calibration images at several thresholds, in ascending order. Each row has
    ``threshold``, ``acceptance``, ``acc_known``, ``acc_unknown`` and ``h_score``.
    """

    def __str__(self) -> str:
        goal = "the best h-score"
        if self.acceptance is not None:
            goal = f"accepting {100 * self.acceptance:g}% of known images"
        names = [name for name, value in self.tradeoff[0].items() if value is not None]
        markers = {self.previous_threshold: "  previous", self.threshold: "  chosen"}
        lines = [
            f"Threshold {self.threshold:.6g}, for {goal}. In percent, on {self.known_count} known "
            f"and {self.unknown_count} unknown images:",
            "".join(f"{name:>13}" for name in names),
        ]
        for row in self.tradeoff:
            cells = [f"{row['threshold']:.6g}", *(percent(row[name]) for name in names[1:])]
            marker = markers.get(row["threshold"] or 0.0, "")
            lines.append("".join(f"{cell:>13}" for cell in cells) + marker)
        return "\n".join(lines)


def sample_digests(digests: Iterable[str]) -> list[str]:
    """Return prefixes of the lowest digests: enough to notice calibration on training images."""
    return heapq.nsmallest(_DIGEST_COUNT, {digest[:_DIGEST_LENGTH] for digest in digests})


def calibrate_run(
    run: Run,
    source: DataSource,
    acceptance: float | None,
    unknown: Sequence[str] | None,
    list_root: str | None = None,
) -> ThresholdCalibration:
    if acceptance is not None and not 0 < acceptance <= 1:
        raise ValueError(f"acceptance must be a fraction above 0 and at most 1, got {acceptance}")
    images, is_labelled = _read_images(source, run.class_names[0], list_root)
    images = select_images(images, run.class_names, unknown, str(images.root))
    is_known = images.labels(run.class_names) != UNKNOWN
    if not is_known.any():
        raise ValueError(f"Calibration needs images of known classes, but {images.root} has none")
    evaluation = evaluate_images(run, images, "calibration")
    known_scores = evaluation.scores[is_known].sort().values.numpy()
    known_count, unknown_count = len(known_scores), len(images) - len(known_scores)
    if acceptance is None and not unknown_count:
        acceptance = _DEFAULT_ACCEPTANCE
    if acceptance is None:
        threshold = _maximize_h_score(evaluation)
    else:
        threshold = _compute_acceptance_threshold(known_scores, acceptance)
    threshold = min(threshold, run.classifier.unknown_score.bounds[1] + _MARGIN)

    listed = [_compute_acceptance_threshold(known_scores, rate) for rate in _LISTED_ACCEPTANCES]
    thresholds = sorted({*listed, evaluation.threshold, threshold})
    curves = vars(compute_tradeoff(evaluation, thresholds))
    curves = curves if is_labelled else curves | {"acc_known": None}
    rows = {
        value: {"threshold": value}
        | {name: None if curve is None else float(curve[index]) for name, curve in curves.items()}
        for index, value in enumerate(thresholds)
    }
    result = ThresholdCalibration(
        threshold, evaluation.threshold, acceptance, known_count, unknown_count, (*rows.values(),)
    )
    for message in _list_warnings(run, images, result):
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    run.classifier.threshold = threshold
    run.history["calibration"] = {
        "known_rejected": 1 - (rows[threshold]["acceptance"] or 0),
        "unknown_caught": rows[threshold]["acc_unknown"],
        **{name: value for name, value in vars(result).items() if name != "tradeoff"},
    }
    return result


def _read_images(
    source: DataSource, known_name: str, list_root: str | None
) -> tuple[ImageSet, bool]:
    """Return the images, and whether they have labels. Unlabelled ones get ``known_name``."""
    if (
        isinstance(source, str | os.PathLike)
        and source
        and (root := Path(source).expanduser()).is_dir()
    ):
        paths = find_images(root)
        if paths and all(Path(path).parent == root for path in paths):
            return ImageSet(root, tuple(paths), (known_name,) * len(paths)), False
    return read_labelled(source, list_root=list_root), True


def _compute_acceptance_threshold(sorted_scores: NDArray[np.float32], acceptance: float) -> float:
    """A new image scores below the k-th lowest of n scores with probability k / (n + 1)."""
    rank = math.ceil(round(acceptance * (len(sorted_scores) + 1), 9))
    last_accepted = sorted_scores[min(max(rank, 1), len(sorted_scores)) - 1]
    return _compute_threshold_above(sorted_scores, last_accepted)


def _maximize_h_score(evaluation: Evaluation) -> float:
    scores = np.unique(evaluation.scores.numpy())
    h_scores = compute_tradeoff(evaluation, np.nextafter(scores, np.float32(np.inf))).h_score
    assert h_scores is not None
    if not h_scores.any():  # no threshold gets both a known and an unknown image right
        is_known = evaluation.labels != UNKNOWN
        return threshold_between(evaluation.scores[is_known], evaluation.scores[~is_known])
    return _compute_threshold_above(scores, scores[h_scores.argmax()])


def _compute_threshold_above(sorted_scores: NDArray[np.float32], score: np.float32) -> float:
    """Return the midpoint to the next score, so that rounding on another machine changes none."""
    index = sorted_scores.searchsorted(score, "right")
    if index == len(sorted_scores):
        return float(score + _MARGIN * max(abs(float(score)), 0.01))
    midpoint = score / 2 + sorted_scores[index] / 2
    return float(midpoint if midpoint > score else sorted_scores[index])


def _list_warnings(run: Run, images: ImageSet, result: ThresholdCalibration) -> list[str]:
    messages, known_count = [], result.known_count
    if result.acceptance is None and min(known_count, result.unknown_count) < _MIN_GROUP_SIZE:
        messages.append(
            f"A threshold from {known_count} known and {result.unknown_count} unknown images is "
            f"unreliable. Use at least {_MIN_GROUP_SIZE} of each."
        )
    if result.acceptance and known_count / (known_count + 1) < result.acceptance < 1:
        minimum = math.ceil(round(result.acceptance / (1 - result.acceptance), 9))
        messages.append(
            f"acceptance {result.acceptance} needs at least {minimum} known images, got "
            f"{known_count}. About {known_count / (known_count + 1):.0%} of new known images will "
            "be accepted."
        )
    if source_digests := set(run.history.get("source_digests", ())):
        digests = map_checked(hash_image, images.paths, "hashing images")
        for path, digest in zip(images.paths, digests, strict=True):
            if digest[:_DIGEST_LENGTH] in source_digests:
                messages.append(
                    f"The run was trained on some of these images, such as {path}. They score "
                    "lower than new ones, so this threshold will reject too many known images."
                )
                break
    return messages
