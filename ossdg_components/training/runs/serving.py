"""The module that is exported, and the check of an exported file against its run."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...data.preprocessing import Preprocessing
from ...methods import OpenSetClassifier
from ..engine.precision import require_full_precision

_TOLERANCE = 2e-3  # of a probability, and of a score relative to max(1, |score|)


class ServingOutputs(NamedTuple):
    labels: Tensor
    scores: Tensor
    probabilities: Tensor


class ServingModule(nn.Module):
    """From uint8 RGB images ``(N, H, W, 3)`` of any size to the fields of ``ServingOutputs``."""

    def __init__(self, classifier: OpenSetClassifier, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.classifier, self.preprocessing = classifier, preprocessing

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pixels = resize_like_pillow(images.permute(0, 3, 1, 2), self.preprocessing.size)
        labels, scores, logits = self.classifier(self.preprocessing.normalise(pixels))
        return labels, scores, logits.softmax(1)


def resize_like_pillow(images: Tensor, size: int) -> Tensor:
    """Resize the width and then the height of ``(N, 3, H, W)``, rounding half up after each."""
    pixels = images.float()
    for shape in ((pixels.shape[2], size), (size, size)):
        pixels = (F.interpolate(pixels, shape, mode="bilinear", antialias=True) + 0.5).floor()
    return pixels


@torch.no_grad()
def verify_export(
    run_file: Callable[[Tensor], Sequence[Tensor]],
    classifier: OpenSetClassifier,
    preprocessing: Preprocessing,
) -> None:
    """Raise ValueError unless ``run_file`` agrees with ``classifier`` after Pillow's resize."""
    for images in _generate_test_batches(preprocessing.size):
        pixels = preprocessing.load(list(images.numpy()))
        with torch.autocast("cpu", enabled=False), require_full_precision(pixels.device):
            _, scores, logits = classifier(preprocessing.normalise(pixels))
            actual = ServingOutputs(*run_file(images))
        # An image at the threshold may get either label, so labels are checked by their rule.
        is_rejected = ~(actual.scores < classifier.threshold)
        label_probabilities = actual.probabilities.gather(1, actual.labels.clamp_min(0)[:, None])
        errors = {
            "scores": (actual.scores - scores) / scores.abs().clamp_min(1),
            "probabilities": actual.probabilities - logits.softmax(1),
            "labels": torch.where(
                is_rejected | (actual.labels < 0),
                (~is_rejected | (actual.labels != -1)).float(),
                actual.probabilities.amax(1) - label_probabilities[:, 0],
            ),
        }
        for name, error in errors.items():
            if not (largest := error.abs().max().item()) <= _TOLERANCE:
                raise ValueError(
                    f"its {name} differ from the run's by {largest:.2g}, above the tolerance "
                    f"{_TOLERANCE}, on images of shape {tuple(images.shape)}"
                )


def _generate_test_batches(size: int) -> Iterator[Tensor]:
    """Yield colour gradients with noise, which a resize without antialiasing would keep."""
    generator = np.random.default_rng(0)
    # At factors of 2 the resize equals Pillow's exactly, so a steep score needs no wider tolerance.
    shapes = (1, size, size), (3, 2 * size, 2 * size), (1, max(size // 2, 1), 2 * size)
    for count, *shape in shapes:
        corners = torch.from_numpy(generator.uniform(0, 191, (count, 3, 4, 4)))
        gradients = F.interpolate(corners, shape, mode="bilinear").permute(0, 2, 3, 1)
        noise = torch.from_numpy(generator.uniform(0, 64, gradients.shape))
        yield (gradients + noise).to(torch.uint8).contiguous()
