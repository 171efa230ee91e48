"""The data that a method's hooks can read."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Protocol

from torch import Tensor

from ..backbones.encoder import TimmEncoder
from ..openset import NameScore


class FeatureView(Protocol):
    """Computes features of an altered image, for :meth:`TrainingData.encode_view`."""

    @property
    def fingerprint(self) -> str:
        """Text that changes whenever the features would. It is part of the cache key."""

    def __call__(self, encoder: TimmEncoder, images: Tensor) -> Tensor:
        """Map normalised images to ``(B, D')``. A row must not depend on the rest of the batch."""


class TrainingData(ABC):
    """A run's training images, without the validation images and without target labels.

    Inputs are what ``forward`` gets, on the method's device and without augmentation: normalised
    images, or the cached features of a frozen backbone. Every process sees all of them.
    """

    class_names: tuple[str, ...]
    """The known classes."""
    labels: Tensor
    """The class of each source image, :math:`(N)` on the CPU, with -1 for unknown."""
    domains: Tensor
    """The index of each source image's domain, :math:`(N)` on the CPU."""
    pixel_range: tuple[Tensor, Tensor]
    """The normalised values of black and of white, each :math:`(3, 1, 1)`."""
    step: int = 0
    """The number of steps that are done."""
    step_count: int
    """The number of steps in the whole run."""

    def build_name_score(self) -> NameScore | None:
        """Return the embedded class names, or None if the backbone has no text encoder."""
        return None

    @abstractmethod
    def iterate_source(
        self, indices: Sequence[int] | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield batches of inputs and labels, for ``indices`` or for all source images."""

    @abstractmethod
    def iterate_target(self) -> Iterator[Tensor]:
        """Yield batches of the target's inputs."""

    @abstractmethod
    def sample_indices(self, count_per_class: int) -> list[int]:
        """Return up to ``count_per_class`` source indices of each known class.

        The choice depends on the images' content alone, so other seeds find most of it cached.
        """

    @abstractmethod
    def encode_view(self, view: FeatureView, indices: Sequence[int]) -> Tensor:
        """Return ``view``'s features of source images. A frozen backbone's are cached."""
