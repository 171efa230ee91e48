"""The result for one image, in plain Python values."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from ..._checks import UNKNOWN, check_count
from ...methods import Prediction


@dataclass(frozen=True)
class Classification:
    """The result of :meth:`Run.classify` for one image.

    Example:
        >>> Classification(None, 0.9, "dog", {"cat": 0.4, "dog": 0.6}).get_top_classes(1)
        [('dog', 0.6)]
    """

    label: str | None
    """The class name, or ``None`` for unknown."""
    score: float
    """The unknown score. The image is rejected if this is at least the run's threshold."""
    nearest_class: str
    """The most probable known class, also for a rejected image."""
    probabilities: dict[str, float]
    """The softmax over the known classes, in the order of ``class_names``. It sums to 1 for an
    unknown image too, so only ``score`` says whether the image is known."""

    def get_top_classes(self, count: int) -> list[tuple[str, float]]:
        """Return up to ``count`` class names with their probabilities, the highest first."""
        check_count("count", count, 0)
        return heapq.nlargest(count, self.probabilities.items(), key=lambda item: item[1])


def get_label_name(label: int, class_names: Sequence[str]) -> str | None:
    return None if label == UNKNOWN else class_names[label]


def convert_prediction(prediction: Prediction, class_names: Sequence[str]) -> list[Classification]:
    labels, scores, logits = prediction
    columns = labels, scores, logits.argmax(1), logits.double().softmax(1)
    return [
        Classification(
            get_label_name(label, class_names),
            score,
            class_names[nearest_index],
            dict(zip(class_names, probabilities, strict=True)),
        )
        for label, score, nearest_index, probabilities in zip(
            *(column.tolist() for column in columns), strict=True
        )
    ]
