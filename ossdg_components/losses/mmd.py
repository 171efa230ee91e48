"""The multi-kernel maximum mean discrepancy between two sets of features."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from .._checks import (
    cast_like,
    check_choice,
    check_floating,
    check_positive,
    check_shape,
    disable_autocast,
    promote_to_float32,
)
from .._fx import trace_as_leaf

Estimator = Literal["unbiased", "biased", "linear"]
_BANDWIDTHS = (0.125, 0.25, 0.5, 1.0, 2.0)


def _check_options(bandwidths: Sequence[float], estimator: Estimator) -> None:
    check_choice("estimator", estimator, get_args(Estimator))
    if not bandwidths:
        raise ValueError(f"bandwidths must not be empty, got {bandwidths!r}")
    for bandwidth in bandwidths:
        check_positive("each of bandwidths", bandwidth)


def _apply_kernels(distances: Tensor, mean_distance: Tensor, bandwidths: Sequence[float]) -> Tensor:
    # The mean is 0 for identical rows, whose distances are 0 under any scale.
    scale = mean_distance.detach()
    exponents = distances / (-2 * scale.masked_fill(scale < torch.finfo(scale.dtype).tiny, 1))
    return torch.stack([(exponents / bandwidth).exp() for bandwidth in bandwidths]).sum(0)


def _estimate_from_neighbours(source: Tensor, target: Tensor, scales: Sequence[float]) -> Tensor:
    rows = torch.stack((source, target))
    distances = (rows[:, None] - rows.roll(1, 1)).square().sum(3)
    mean_distance = 2 * rows.flatten(0, 1).var(0).sum()
    means = _apply_kernels(distances, mean_distance, scales).mean(2)
    return means[0, 0] + means[1, 1] - means[0, 1] - means[1, 0]


def _estimate_from_all_pairs(
    source: Tensor, target: Tensor, labels: Tensor, scales: Sequence[float], keeps_self_pairs: bool
) -> Tensor:
    """Return the mean of the classes' estimates, from one matrix of pair weights."""
    rows = torch.cat((source, target))
    rows = rows - rows[:1].detach()  # avoids cancellation, and makes identical rows exactly 0
    indices, norms = torch.arange(len(rows), device=rows.device), rows.square().sum(1)
    is_self_pair, is_source = indices[:, None] == indices, indices < len(source)
    distances = torch.addmm(norms[:, None] + norms, rows, rows.T, alpha=-2)
    distances = distances.clamp_min(0).masked_fill(is_self_pair, 0)

    same_class = (labels[:, None] == labels).to(rows.dtype)
    between = same_class * (is_source[:, None] != is_source)
    within = same_class - between
    class_sizes, own_sizes, other_sizes = same_class.sum(1), within.sum(1), between.sum(1)
    distance_sums = same_class @ (distances.detach() * same_class).sum(1)
    mean_distances = distance_sums / (class_sizes * (class_sizes - 1)).clamp_min(1)
    kernels = _apply_kernels(distances, mean_distances[:, None], scales)

    if not keeps_self_pairs:
        within = within.masked_fill(is_self_pair, 0)
    within_means = (kernels * within).sum(1) / within.sum(1).clamp_min(1)
    between_means = (kernels * between).sum(1) / other_sizes.clamp_min(1)
    is_counted = torch.minimum(own_sizes, other_sizes) >= (1 if keeps_self_pairs else 2)
    total = (is_counted * (within_means - between_means) / own_sizes).sum()
    return total / (is_counted / class_sizes).sum().round().clamp_min(1)


@trace_as_leaf
def mk_mmd_loss(
    source: Tensor,
    target: Tensor,
    source_labels: Tensor | None = None,
    target_labels: Tensor | None = None,
    *,
    bandwidths: Sequence[float] = _BANDWIDTHS,
    estimator: Estimator = "unbiased",
) -> Tensor:
    """Compute :class:`MKMMDLoss`, which gives the formula, the arguments and the shapes.

    Example:
        >>> mk_mmd_loss(torch.zeros(1, 1), torch.ones(1, 1), bandwidths=[0.5], estimator="biased")
        tensor(1.2642)
    """
    _check_options(bandwidths, estimator)
    check_shape("source", source, "ND")
    check_shape("target", target, (len(source) if estimator == "linear" else "M", source.shape[1]))
    minimum = 1 if estimator == "biased" else 2
    for name, rows in (("source", source), ("target", target)):
        check_floating(name, rows)
        if len(rows) < minimum:
            raise ValueError(
                f"{name} needs {minimum} or more rows for estimator {estimator!r}, got {len(rows)}"
            )
    if source_labels is None and target_labels is None:
        labels = source.new_zeros(len(source) + len(target))
    elif source_labels is None or target_labels is None or estimator == "linear":
        raise ValueError(
            "source_labels and target_labels must be given together, and not with estimator "
            f"'linear'; got estimator {estimator!r}"
        )
    else:
        check_shape("source_labels", source_labels, (len(source),))
        check_shape("target_labels", target_labels, (len(target),))
        labels = torch.cat((source_labels, target_labels))
    with disable_autocast(source):
        sets = promote_to_float32(source), promote_to_float32(target)
        if estimator == "linear":
            loss = _estimate_from_neighbours(*sets, bandwidths)
        else:
            loss = _estimate_from_all_pairs(*sets, labels, bandwidths, estimator == "biased")
    return cast_like(loss, source)


class MKMMDLoss(nn.Module):
    r"""The squared multi-kernel maximum mean discrepancy, MK-MMD (Long et al., 2015).

    It measures how much two sets of features differ in distribution:

    .. math::
        L = \overline{k(s, s')} + \overline{k(t, t')} - 2\,\overline{k(s, t)} \qquad
        k(a, b) = \sum_c \exp\Big(-\frac{\lVert a - b \rVert^2}{2\,c\,m}\Big)

    :math:`m` is the mean squared distance between two different rows of both sets, and has no
    gradient. With labels, each class gets its own :math:`L` and :math:`m`, and the result is the
    mean over the classes that have enough rows in both sets, or 0 if none has.

    Args:
        bandwidths: the values of :math:`c`, one for each Gaussian kernel.
        estimator: ``"unbiased"`` omits the pairs of a row with itself, needs 2 rows in each set,
            and can be negative. ``"biased"`` keeps them. Both take :math:`(N + M)^2` memory.
            ``"linear"`` pairs row :math:`i` only with row :math:`i + 1`, cyclically, and needs
            :math:`N = M`.

    Shape:
        - Input: source :math:`(N, D)` and target :math:`(M, D)`; optionally their labels,
          :math:`(N)` and :math:`(M)`.
        - Output: a scalar.

    Example:
        >>> source = torch.randn(64, 8)
        >>> bool(MKMMDLoss()(source, source + 2) > MKMMDLoss()(source, torch.randn(64, 8)))
        True
    """

    def __init__(
        self, *, bandwidths: Sequence[float] = _BANDWIDTHS, estimator: Estimator = "unbiased"
    ) -> None:
        super().__init__()
        _check_options(bandwidths, estimator)
        self.bandwidths = tuple(bandwidths)
        self.estimator: Estimator = estimator

    def forward(
        self,
        source: Tensor,
        target: Tensor,
        source_labels: Tensor | None = None,
        target_labels: Tensor | None = None,
    ) -> Tensor:
        return mk_mmd_loss(
            source,
            target,
            source_labels,
            target_labels,
            bandwidths=self.bandwidths,
            estimator=self.estimator,
        )

    def extra_repr(self) -> str:
        return f"bandwidths={self.bandwidths}, estimator={self.estimator!r}"
