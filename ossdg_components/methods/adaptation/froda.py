"""A reconstruction of D-FRODA (Baktashmotlagh et al., 2019), for which no code was found."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._checks import check_count, check_fraction, check_not_negative, check_positive
from ..base import Method
from ..training_data import TrainingData
from .fitting import (
    FeatureNormalization,
    OneVsOneHead,
    build_projection,
    compute_principal_axes,
    encode_domains,
)
from .presets import FROZEN_PAPER, QUICK, UNKNOWN_CLASS

_PROXIMAL_STEPS = 20
_DICTIONARY_SWEEPS = 3
_EPSILON = 1e-12


class GroupLassoCoder(nn.Module):
    r"""Codes features in a shared basis :math:`V` and a private basis :math:`U`.

    .. math::
        \min_{a, c}\ \lVert x - a V - c U \rVert^2 + \lambda (\lVert a \rVert + \lVert c \rVert)

    It takes 20 proximal gradient steps from the ridge solution. The count is fixed, so it exports.

    Args:
        in_features: :math:`D`.
        rank: :math:`d`, the number of rows of each basis.
        sparsity_weight: :math:`\lambda`.

    Shape:
        - Input: :math:`(B, D)`.
        - Output: :math:`a` and :math:`c`, concatenated: :math:`(B, 2 d)`.

    Example:
        >>> coder = GroupLassoCoder(2, 1, sparsity_weight=1.0)
        >>> coder.set_bases(torch.eye(2))
        >>> coder(torch.tensor([[2.0, 0.25]]))
        tensor([[1.5000, 0.0000]])
    """

    bases: Tensor
    ridge_inverse: Tensor
    step_size: Tensor

    def __init__(self, in_features: int, rank: int, sparsity_weight: float) -> None:
        super().__init__()
        check_positive("sparsity_weight", sparsity_weight)
        self.in_features, self.rank, self.sparsity_weight = in_features, rank, sparsity_weight
        self.register_buffer("bases", torch.zeros(2 * rank, in_features))
        self.register_buffer("ridge_inverse", torch.zeros(2 * rank, 2 * rank))
        self.register_buffer("step_size", torch.zeros(()))

    def set_bases(self, bases: Tensor) -> None:
        """Set the rows of :math:`V`, followed by those of :math:`U`."""
        eigenvalues, vectors = torch.linalg.eigh(bases @ bases.T)
        self.bases.copy_(bases)
        self.ridge_inverse.copy_(vectors / (eigenvalues + self.sparsity_weight) @ vectors.T)
        self.step_size.copy_(1 / eigenvalues[-1].clamp_min(_EPSILON))

    def forward(self, features: Tensor) -> Tensor:
        correlations, gram = features @ self.bases.T, self.bases @ self.bases.T
        codes = correlations @ self.ridge_inverse
        offsets, step_matrix = self.step_size * correlations, self.step_size * gram
        shrinkage = self.step_size * self.sparsity_weight / 2
        for _ in range(_PROXIMAL_STEPS):
            groups = (codes + offsets - codes @ step_matrix).view(-1, 2, self.rank)
            norms = torch.linalg.vector_norm(groups, dim=2, keepdim=True)
            codes = (groups * (1 - shrinkage / torch.maximum(norms, shrinkage))).flatten(1)
        return codes


class SubspaceHead(nn.Module):
    r"""Classifies the shared codes of a :class:`GroupLassoCoder`, and adds a logit for unknown.

    .. math:: l_{K+1} = \max_{k \le K} l_k + \ln \frac{\rho \lVert c \rVert}{\lVert a \rVert}

    :math:`l_k` is an SVM's logit for the shared code :math:`a`, and :math:`\rho` is
    ``unknown_ratio``. Unknown has the largest logit when
    :math:`\lVert a \rVert \le \rho \lVert c \rVert`.

    Shape:
        - Input: :math:`(B, 2 d)`, for the ``rank`` :math:`d`.
        - Output: :math:`(B, K + 1)`.

    Example:
        >>> SubspaceHead(1, 2, unknown_ratio=0.2)(torch.tensor([[0.1, 1.0]])).argmax(1)
        tensor([2])
    """

    def __init__(self, rank: int, num_classes: int, unknown_ratio: float) -> None:
        super().__init__()
        self.rank, self.num_classes, self.unknown_ratio = rank, num_classes, unknown_ratio
        self.svm = OneVsOneHead(rank, num_classes)

    def forward(self, codes: Tensor) -> Tensor:
        logits = self.svm(codes[:, : self.rank])
        norms = torch.linalg.vector_norm(codes.view(-1, 2, self.rank), dim=2)
        ratios = (self.unknown_ratio * norms[:, 1:] + _EPSILON) / (norms[:, :1] + _EPSILON)
        return torch.cat((logits, logits.amax(1, keepdim=True) + ratios.log()), 1)


class DFRODA(Method):
    r"""A reconstruction of D-FRODA (Baktashmotlagh et al.): shared and private subspaces.

    On unit-length features after a joint PCA, with one-hot labels :math:`Y`, it minimises

    .. math::
        \lVert X_t - A V - C U \rVert^2 + \alpha \lVert X_s - S V \rVert^2
        + \beta \lVert Y - S W \rVert^2 + \lambda \sum_i (\lVert a_i \rVert + \lVert c_i \rVert)

    over one matrix at a time. :math:`V` is the basis that both domains share and :math:`U` is the
    target's private basis; their rows have a norm of at most 1. :math:`S` holds the source's codes,
    and :math:`W` maps them to labels. A target image has a shared code :math:`a_i` and a private
    code :math:`c_i`, which are rows of :math:`A` and :math:`C`.

    An image is unknown when :math:`\lVert a \rVert \le \rho \lVert c \rVert`. A linear SVM, fitted
    to :math:`S`, classifies the others by :math:`a`. The method takes no training steps, and does
    not read source unknowns.

    Example:
        The third axis occurs only in the target, so its image has only a private code:

        >>> method = DFRODA(OpenSetClassifier(SmallConvNet(), 2), DFRODA.Options(rank=1))
        >>> source = torch.tensor([[1.0, 0, 0], [-1, 0, 0], [1, 0.1, 0], [-1, -0.1, 0]])
        >>> target = torch.tensor([[1.0, 0, 0], [0, 0, 1]])
        >>> coder, _ = method.factorize(source, torch.tensor([0, 1, 0, 1]), target)
        >>> coder(target).abs().round()
        tensor([[1., 0.],
                [0., 1.]])
    """

    @dataclass(frozen=True)
    class Options:
        """The options of D-FRODA.

        Args:
            rank: the dimension of each subspace; null is the number of known classes. It is
                limited to half of the width after the PCA.
            rounds: how often every matrix is updated.
            source_weight: alpha, the weight of the source's reconstruction error.
            label_weight: beta, the weight of the label error; 0 gives FRODA.
            sparsity_weight: lambda, the weight of the group lasso.
            unknown_ratio: rho, the largest ratio of the shared to the private norm that is unknown.
            variance_fraction: the fraction of the variance that the PCA keeps.
            svm_penalty: the SVM's C.
        """

        rank: int | None = 20
        rounds: int = 50
        source_weight: float = 0.1
        label_weight: float = 0.01
        sparsity_weight: float = 0.001
        unknown_ratio: float = 0.2
        variance_fraction: float = 0.99
        svm_penalty: float = 1.0

        def __post_init__(self) -> None:
            if self.rank is not None:
                check_count("rank", self.rank)
            check_count("rounds", self.rounds, 0)
            check_not_negative("label_weight", self.label_weight)
            check_fraction("variance_fraction", self.variance_fraction)
            for name in ("source_weight", "sparsity_weight", "unknown_ratio", "svm_penalty"):
                check_positive(name, getattr(self, name))

    presets: ClassVar = {
        # With the defaults, no code is sparse and no ratio is as low as 0.2: nothing is rejected.
        "quick": QUICK
        | UNKNOWN_CLASS
        | {
            "dfroda": {
                "rank": None,
                "source_weight": 0.03,
                "svm_penalty": 10.0,
                "sparsity_weight": 0.1,
                "unknown_ratio": 1.0,
            }
        },
        "paper": FROZEN_PAPER | UNKNOWN_CLASS,
    }
    needs_target = True
    trains_score = "unknown_class"

    def after_training(self, data: TrainingData) -> None:
        classifier, options, normalization = self.classifier, self.options, FeatureNormalization()
        source, target = map(normalization, encode_domains(classifier, data))
        joined = torch.cat((source, target))
        mean, (variances, axes) = joined.mean(0), compute_principal_axes(joined)
        is_short = variances.cumsum(0) < options.variance_fraction * variances.sum()
        axes = axes[: max(int(is_short.sum()) + 1, 2)]
        source, target = (source - mean) @ axes.T, (target - mean) @ axes.T
        coder, source_codes = self.factorize(source, data.labels, target)
        head = SubspaceHead(coder.rank, classifier.num_classes, options.unknown_ratio)
        head.svm.fit(source_codes, data.labels, options.svm_penalty)
        classifier.set_head(normalization, build_projection(axes, mean), coder.float(), head)
        classifier.to(self.progress.device)

    def factorize(
        self, source: Tensor, labels: Tensor, target: Tensor
    ) -> tuple[GroupLassoCoder, Tensor]:
        """Return the coder, which holds :math:`V` and :math:`U`, and the source's codes."""
        options, width = self.options, source.shape[1]
        rank = min(options.rank or self.classifier.num_classes, width // 2)
        alpha, beta = options.source_weight, options.label_weight
        axes, one_hot = compute_principal_axes(source)[1], F.one_hot(labels).to(source.dtype)
        shared, private = axes[:rank], axes[-rank:]
        coder = GroupLassoCoder(width, rank, options.sparsity_weight).to(source.dtype)
        coder.set_bases(torch.cat((shared, private)))
        source_codes = source @ shared.T
        for _ in range(options.rounds):
            codes = coder(target)
            gram, correlations = codes.T @ codes, codes.T @ target
            gram[:rank, :rank] += alpha * source_codes.T @ source_codes
            correlations[:rank] += alpha * source_codes.T @ source
            coder.set_bases(_update_bases(coder.bases, gram, correlations))
            shared = coder.bases[:rank]
            label_map = torch.linalg.pinv(source_codes) @ one_hot
            normal_matrix = alpha * shared @ shared.T + beta * label_map @ label_map.T
            right_side = alpha * source @ shared.T + beta * one_hot @ label_map.T
            source_codes = right_side @ torch.linalg.pinv(normal_matrix, hermitian=True)
        return coder, source_codes


def _update_bases(bases: Tensor, gram: Tensor, correlations: Tensor) -> Tensor:
    """Minimise the squared error over one row at a time, within the unit ball; U's rows first."""
    bases = bases.clone()
    used_rows = (gram.diagonal() > _EPSILON).nonzero()[:, 0].flip(0).tolist()
    for index in used_rows * _DICTIONARY_SWEEPS:
        row = bases[index] + (correlations[index] - gram[index] @ bases) / gram[index, index]
        bases[index] = row / row.norm().clamp_min(1)
    return bases
