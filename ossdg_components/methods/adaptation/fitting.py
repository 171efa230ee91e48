"""The parts of methods that fit a head to frozen features, without training steps."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._checks import check_count
from ..._extras import require_extra
from ..classifier import OpenSetClassifier
from ..training_data import TrainingData


class FeatureNormalization(nn.Module):
    r"""Divides each image's features by their ``p``-norm.

    .. math:: f' = f / \lVert f \rVert_p

    Shape:
        - Input: :math:`(B, D)`.
        - Output: the same.

    Example:
        >>> FeatureNormalization(p=1)(torch.tensor([[1.0, 3.0]]))
        tensor([[0.2500, 0.7500]])
    """

    def __init__(self, p: float = 2.0) -> None:
        super().__init__()
        self.p = p

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features, self.p)


class OneVsOneHead(nn.Module):
    r"""A linear classifier for each pair of classes. A class's logit is its lowest margin.

    .. math:: l_k = \min_{j \ne k} (w_{kj} \cdot x + b_{kj}) \qquad (w, b)_{jk} = -(w, b)_{kj}

    A class that wins all its pairs has the largest logit, as it has the most votes.

    Shape:
        - Input: :math:`(B, D)`.
        - Output: :math:`(B, K)`.

    Example:
        >>> head = OneVsOneHead(3, 3).fit(torch.eye(3), torch.arange(3), penalty=1.0)
        >>> head(torch.eye(3)).argmax(1)
        tensor([0, 1, 2])
    """

    margin_indices: Tensor

    def __init__(self, in_features: int, num_classes: int) -> None:
        super().__init__()
        check_count("num_classes", num_classes, 2)
        self.in_features, self.num_classes = in_features, num_classes
        first, second = torch.triu_indices(num_classes, num_classes, 1)
        self.linear = nn.Linear(in_features, len(first))
        # Row k indexes class k's margins, in the pairs' margins followed by their negatives.
        table = torch.full((num_classes, num_classes), -1)
        table[first, second], table[second, first] = torch.arange(2 * len(first)).view(2, -1)
        self.register_buffer("margin_indices", table[table >= 0].view(num_classes, -1), False)

    @torch.no_grad()
    def fit(self, features: Tensor, labels: Tensor, penalty: float) -> Self:
        """Fit a linear SVM, whose C is ``penalty``. Every class must occur in ``labels``."""
        with require_extra():
            from sklearn.svm import SVC

        if (classes := labels.unique().tolist()) != list(range(self.num_classes)):
            raise ValueError(f"labels must hold each of {self.num_classes} classes, got {classes}")
        svm = SVC(C=penalty, kernel="linear").fit(features.cpu().numpy(), labels.cpu().numpy())
        sign = -1 if self.num_classes == 2 else 1  # scikit-learn negates a binary classifier
        self.linear.weight.copy_(sign * torch.tensor(svm.coef_))
        self.linear.bias.copy_(sign * torch.tensor(svm.intercept_))
        return self

    def forward(self, features: Tensor) -> Tensor:
        margins = self.linear(features)
        return torch.cat((margins, -margins), 1)[:, self.margin_indices].amin(2)


@torch.no_grad()
def encode_domains(classifier: OpenSetClassifier, data: TrainingData) -> tuple[Tensor, Tensor]:
    """Return the pooled features of the source and of the target, in float64 on the CPU."""
    source, target = (
        torch.cat([classifier.encoder(inputs).pooled.cpu() for inputs in batches]).double()
        for batches in ((inputs for inputs, _ in data.iterate_source()), data.iterate_target())
    )
    return source, target


def compute_principal_axes(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the variances in descending order, and their directions as rows."""
    variances, directions = torch.linalg.eigh(torch.atleast_2d(features.T.cov(correction=0)))
    return variances.flip(0), directions.T.flip(0)


@torch.no_grad()
def build_projection(axes: Tensor, mean: Tensor) -> nn.Linear:
    """Return the layer that computes ``(x - mean) @ axes.T``."""
    layer = nn.Linear(axes.shape[1], len(axes))
    layer.weight.copy_(axes)
    layer.bias.copy_(-axes @ mean)
    return layer
