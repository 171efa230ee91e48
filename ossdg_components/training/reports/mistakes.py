"""What went wrong in an evaluation: confusions, figures for each class, and the worst images."""

import io
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from PIL import Image
from torch import Tensor

from ..._checks import UNKNOWN
from ...data.preprocessing import Preprocessing
from ...images.decoding import ImageReadError, load_image
from .evaluation import Evaluation

_GALLERY_GROUP_SIZE = 12
_THUMBNAIL_SIZE = 144


@dataclass(frozen=True)
class ClassFigures:
    """The outcomes of one known class's images, and the precision of its label."""

    name: str
    image_count: int
    accuracy: float | None
    rejected: float | None
    misclassified: float | None
    precision: float | None
    unknown_accepted_count: int


@dataclass(frozen=True)
class UnknownClassFigures:
    name: str
    image_count: int
    rejected: float
    most_frequent_label: int | None
    """The known class that most of its accepted images get."""


@dataclass(frozen=True)
class GalleryItem:
    jpeg: bytes | None
    """None if the image can no longer be read."""
    path: str
    true_name: str
    nearest_class: int
    score: float


def count_confusions(evaluation: Evaluation) -> Counter[tuple[int, int]]:
    """Return the non-zero entries of the confusion matrix, by true and predicted label."""
    return Counter(zip(evaluation.labels.tolist(), evaluation.predictions.tolist(), strict=True))


def compute_class_figures(evaluation: Evaluation, class_names: Sequence[str]) -> list[ClassFigures]:
    """Return a row for each known class, from the lowest accuracy to those without images."""
    confusions = count_confusions(evaluation)
    true_counts = Counter(evaluation.labels.tolist())
    predicted_counts = Counter(evaluation.predictions.tolist())
    rows = []
    for label, name in enumerate(class_names):
        total, correct, rejected = (
            true_counts[label],
            confusions[label, label],
            confusions[label, UNKNOWN],
        )
        fractions = [_divide(n, total) for n in (correct, rejected, total - correct - rejected)]
        precision = _divide(correct, predicted_counts[label])
        rows.append(
            ClassFigures(
                name,
                total,
                fractions[0],
                fractions[1],
                fractions[2],
                precision,
                confusions[UNKNOWN, label],
            )
        )
    return sorted(rows, key=lambda row: (row.accuracy is None, row.accuracy))


def compute_unknown_class_figures(evaluation: Evaluation) -> list[UnknownClassFigures]:
    """Return a row for each unknown class, the least rejected first."""
    counts: dict[str, Counter[int]] = defaultdict(Counter)
    columns = evaluation.images.names, evaluation.labels.tolist(), evaluation.predictions.tolist()
    for name, label, prediction in zip(*columns, strict=True):
        if label == UNKNOWN:
            counts[name][prediction] += 1
    rows = []
    for name, counter in counts.items():
        total, rejected = counter.total(), counter.pop(UNKNOWN, 0)
        label = counter.most_common(1)[0][0] if counter else None
        rows.append(UnknownClassFigures(name, total, rejected / total, label))
    return sorted(rows, key=lambda row: row.rejected)


def iterate_gallery(
    evaluation: Evaluation, preprocessing: Preprocessing
) -> Iterator[tuple[str, list[GalleryItem]]]:
    """Yield each kind of mistake, with the images that lie farthest from the threshold."""
    labels, predictions, images = evaluation.labels, evaluation.predictions, evaluation.images
    is_known, is_accepted = labels != UNKNOWN, predictions != UNKNOWN
    groups: dict[str, Tensor] = {
        "Unknown images that were accepted": ~is_known & is_accepted,
        "Known images given another class": is_known & is_accepted & (predictions != labels),
        "Known images that were rejected": is_known & ~is_accepted,
    }
    order = (evaluation.scores - evaluation.threshold).abs().argsort(descending=True, stable=True)
    for title, mask in groups.items():
        items = [
            GalleryItem(
                _encode_thumbnail(images.paths[index], preprocessing),
                images.paths[index],
                images.names[index],
                int(evaluation.nearest_classes[index]),
                float(evaluation.scores[index]),
            )
            for index in order[mask[order]][:_GALLERY_GROUP_SIZE].tolist()
        ]
        if items:
            yield f"{title}: the worst {len(items)} of {int(mask.sum()):,}", items


def _encode_thumbnail(path: str, preprocessing: Preprocessing) -> bytes | None:
    try:
        pixels = load_image(path, _THUMBNAIL_SIZE, value_range=preprocessing.value_range)
    except ImageReadError:
        return None
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(
        buffer := io.BytesIO(), "JPEG", quality=85
    )
    return buffer.getvalue()


def _divide(count: int, total: int) -> float | None:
    return count / total if total else None
