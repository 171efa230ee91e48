"""The rule that joins the parts of the combined score. docs/unknowns.md explains each constant."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# Cosine distances and the margins of names and nouns are in absolute units.
_NEAR_THRESHOLD = 1 / 3
_FEW_CLASSES = 20
_FEW_CLASSES_OFFSET = 0.2
_SHIFT_DISTANCE = 0.13
_SHIFT_TEXTURE_RANGE = (1.0, 2.25)
_REMOTE_RANGE = (1.75, 4.25)
_REMOTE_PENALTY = 0.5
_TEXTURE_SEPARATION_RANGE = (0.5, 1.0)
_NOUN_GAP_RANGE = (0.3, 0.9)
_NOUN_POSITION = 0.9
_NOUN_WEIGHT = 0.6
_NAME_POSITIONS = (1.1, 0.6)  # at a name weight of 0 and of 1
_MAX_NAME_THRESHOLD = 5.0
_MIN_NAME_SCALE = 3.0
_NAME_WEIGHT = 3.5
_NAME_WEIGHT_RANGE = (0.15, 0.5)
_UNRELATED_DISTANCE = (0.125, 2.5)
_UNRELATED_NAME_MARGIN = 4.0
_MIN_GAP = 1e-4


class Terms(NamedTuple):
    """The parts' values, for each image or as one statistic. A part that is absent is zero."""

    distance: Tensor
    angle: Tensor
    texture_distance: Tensor
    texture_angle: Tensor
    prototype: Tensor
    ridge: Tensor
    name: Tensor
    noun: Tensor
    reject: Tensor


@dataclass(frozen=True)
class CombinationRule:
    """Maps terms to a margin that is 0 at the threshold, and about 0.5 for a typical unknown."""

    known: Terms
    """The medians of held-out images of known classes."""
    left_out: Terms
    """The medians of images whose class was left out."""
    spread: Terms
    """The deviations of the held-out images."""
    class_count: int
    name_weight: Tensor
    reject_threshold: Tensor | None
    has_texture: bool
    has_text: bool

    def compute_margin(self, terms: Terms) -> Tensor:
        parts = zip(terms, self.known, self._gap, strict=True)
        scaled = Terms(*((value - median) / gap for value, median, gap in parts))
        remoteness = ramp(scaled.distance, *_REMOTE_RANGE)
        shift = ramp(terms.prototype - self.known.prototype, 0, _SHIFT_DISTANCE)
        shift = shift.maximum(ramp(scaled.texture_distance, *_SHIFT_TEXTURE_RANGE))
        near, far = self._compute_near(terms, scaled), self._compute_far(terms, remoteness)
        main, overrides = (
            near + shift.maximum(remoteness) * (far - near),
            self._compute_overrides(terms),
        )
        # An override that does not reject must not limit how low a known image can score.
        return torch.where(overrides >= 0, main.maximum(overrides), main)

    @property
    def _gap(self) -> Terms:
        parts = zip(self.known, self.left_out, self.spread, strict=True)
        return Terms(
            *((high - low).maximum(spread).clamp_min(_MIN_GAP) for low, high, spread in parts)
        )

    @property
    def _texture_weight(self) -> Tensor:
        """From 0 to 1. A change of domain moves texture most, so it counts only where it helps."""
        parts = zip(self.known, self.left_out, self.spread, strict=True)
        separation = Terms(
            *(
                (high - low).clamp_min(0) / spread.clamp_min(1e-6) + 0.1
                for low, high, spread in parts
            )
        )
        ratio = separation.texture_distance + separation.texture_angle
        ratio = ratio / (separation.distance + separation.angle)
        # Without nouns, nothing shows whether the classes differ by meaning.
        semantic_weight = self._noun_weight if self.has_text else 0.5
        weight = (1 - semantic_weight) * (1 - self.name_weight / 2)
        return weight * ramp(ratio, *_TEXTURE_SEPARATION_RANGE)

    @property
    def _noun_weight(self) -> Tensor:
        """From 0 to 1: how well common nouns separate the classes, as for everyday objects."""
        return ramp(self.left_out.noun - self.known.noun, *_NOUN_GAP_RANGE)

    def _compute_near(self, terms: Terms, scaled: Terms) -> Tensor:
        visual = (scaled.distance + scaled.angle) / 2
        if self.has_texture:
            texture = (2 * scaled.texture_distance + scaled.texture_angle) / 3
            visual = visual + self._texture_weight * (texture - visual)
        name = (terms.name - self.known.name) / (self.left_out.name - self.known.name).clamp_min(1)
        # Among few classes, a left-out one is further from the rest than an unseen one is from all.
        threshold = 0.5 - (0.5 - _NEAR_THRESHOLD) * min(_FEW_CLASSES / self.class_count, 1)
        threshold -= _FEW_CLASSES_OFFSET / self.class_count
        return _average(visual, name, self.name_weight / 4) - threshold

    def _compute_far(self, terms: Terms, remoteness: Tensor) -> Tensor:
        known, left_out = self.known, self.left_out
        # With few classes, a refit without one says little, and the ridge score's limit is used.
        ridge_range = (1 - known.ridge).clamp_min(_MIN_GAP)
        refit_range = 1.3 * self._gap.ridge + ridge_range * (2 / self.class_count)
        ridge = (terms.ridge - known.ridge) / ridge_range.minimum(refit_range) - 0.5
        ridge = ridge + _REMOTE_PENALTY * remoteness * (1 - self.name_weight)
        noun = (terms.noun - known.noun) / (left_out.noun - known.noun).clamp_min(1)
        visual = _average(ridge, noun - _NOUN_POSITION, _NOUN_WEIGHT * self._noun_weight)
        (first, last), name_gap = _NAME_POSITIONS, left_out.name - known.name
        name_threshold = known.name + (first + self.name_weight * (last - first)) * name_gap
        name = terms.name - name_threshold.clamp_max(_MAX_NAME_THRESHOLD)
        name = name / name_gap.clamp_min(_MIN_NAME_SCALE)
        return _average(visual, name, _NAME_WEIGHT * ramp(self.name_weight, *_NAME_WEIGHT_RANGE))

    def _compute_overrides(self, terms: Terms) -> Tensor:
        """Return the highest margin of the rules for unrelated images and for things to reject."""
        known, left_out, weight = self.known, self.left_out, self.name_weight
        offset, slope = _UNRELATED_DISTANCE
        expected_name = known.name + weight * (left_out.name - known.name)
        margins = [
            terms.prototype * (1 - weight.square()) / (offset + slope * left_out.prototype) - 1,
            (terms.name - expected_name) / _UNRELATED_NAME_MARGIN - 1,
        ]
        if self.reject_threshold is not None:
            margins.append((terms.reject - self.reject_threshold) / _UNRELATED_NAME_MARGIN)
        return torch.stack(margins, 1).amax(1)


def ramp(values: Tensor, start: float, end: float) -> Tensor:
    return ((values - start) / (end - start)).clamp(0, 1)


def _average(first: Tensor, second: Tensor, second_weight: Tensor) -> Tensor:
    return (first + second_weight * second) / (1 + second_weight)
