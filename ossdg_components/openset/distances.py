"""Scores from the distance between an image's features and the source's."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from .._checks import cast_like, check_count, check_shape, disable_autocast
from .base import Score
from .features import ClassStatistics, check_source_features, normalize_features

_MAX_CHUNK_ELEMENTS = 2**24


class NeighbourScore(Score):
    r"""Scores an image by its distance to the k-th nearest training image (Sun et al., ICML 2022).

    With the image's features :math:`f`, and the features :math:`f_{(k)}` of that neighbour:

    .. math:: s = 1 - \cos(f, f_{(k)})

    First call :meth:`fit`, or load a state dict, which contains the training images' features.

    Args:
        k: the rank of the neighbour. With fewer than ``k`` training images, the farthest is used.
        relative: whether to add the mean cosine to all training images,
            :math:`\frac1N \sum_i \cos(f, f_i)`. A change of domain lowers every cosine, and this
            term cancels most of that, so that a threshold from the source domain still applies. The
            range becomes -1 to 3.

    Raises:
        ValueError: it has not been fitted, or :math:`D` differs from the source's.

    Shape:
        - Input: pooled features :math:`(B, D)`.
        - Output: :math:`(B)`, from 0 to 2.

    Example:
        >>> NeighbourScore().fit(torch.eye(2))(torch.tensor([[5.0, 0.0], [-3.0, 4.0]]))
        tensor([0.0000, 0.2000])
    """

    bounds = (-1.0, 3.0)
    references: Tensor

    def __init__(self, *, k: int = 1, relative: bool = False) -> None:
        super().__init__()
        check_count("k", k)
        self.k, self.relative = k, relative
        if not relative:
            self.bounds = (0.0, 2.0)
        self.register_buffer("references", torch.zeros(0, 0))

    def fit(
        self,
        features: Tensor,
        labels: Tensor | None = None,
        class_names: Sequence[str] | None = None,
    ) -> Self:
        """Store the source's finite features :math:`(N, D)`. The labels are not needed."""
        check_source_features(features)
        self.references = normalize_features(features.detach())
        return self

    def forward(self, features: Tensor) -> Tensor:
        self.check_fitted(self.references)
        reference_count, num_features = self.references.shape
        check_shape("features", features, ("B", num_features))
        with disable_autocast(features):
            directions = normalize_features(features)
            references = self.references.to(directions.dtype)
            # Split the references, not the images, so that an exported batch size stays dynamic.
            chunk_rows = (
                reference_count
                if torch.compiler.is_compiling()
                else _MAX_CHUNK_ELEMENTS // max(len(features), 1)
            )
            first, *others = references.split(max(chunk_rows, self.k))
            nearest = (directions @ first.T).topk(min(self.k, reference_count)).values
            for chunk in others:
                nearest = torch.cat((nearest, directions @ chunk.T), 1).topk(self.k).values
            distances = 1 - nearest[:, -1]
            if self.relative:
                distances = distances + directions @ references.mean(0)
        return cast_like(distances, features)

    def get_arguments(self) -> dict[str, Any]:
        return {"k": self.k, "relative": self.relative}


class PrototypeScore(NeighbourScore):
    r"""Scores an image by the cosine distance from its features :math:`f` to the nearest class.

    A class's prototype :math:`m_k` is the mean direction of its training images' features:

    .. math:: s = 1 - \max_k \cos(f, m_k) \qquad m_k = \sum_{y_i = k} \frac{f_i}{\|f_i\|}

    First call :meth:`fit`, or load a state dict.

    Args:
        relative: whether to add the mean cosine to all prototypes, as in :class:`NeighbourScore`.

    Shape:
        - Input: pooled features :math:`(B, D)`.
        - Output: :math:`(B)`, from 0 to 2.

    Example:
        >>> score = PrototypeScore().fit(torch.eye(2), torch.tensor([0, 0]))
        >>> score(torch.tensor([[1.0, -1.0]]))
        tensor([1.])
    """

    def __init__(self, *, relative: bool = False) -> None:
        super().__init__(relative=relative)

    def fit(
        self,
        features: Tensor,
        labels: Tensor | None = None,
        class_names: Sequence[str] | None = None,
    ) -> Self:
        """Average the source's finite features :math:`(N, D)` by their classes :math:`(N)`."""
        means = ClassStatistics(features, labels).means
        dtype = torch.promote_types(features.dtype, torch.float32)
        return super().fit(means.to(features.device, dtype))

    def get_arguments(self) -> dict[str, Any]:
        return {"relative": self.relative}
