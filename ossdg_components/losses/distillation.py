"""Distillation between feature maps."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from .._checks import check_floating, check_positive, check_shape, promote_to_float32
from .._fx import trace_as_leaf
from ..style.layout import Layout, LayoutName
from .reduction import PerSampleLoss, Reduction, reduce_losses

_DEFAULT_LAYOUT = Layout()
_MIN_NHWC_CHANNELS = 8
_MAX_ASPECT_RATIO = 4


def _resembles_nhwc(shape: Sequence[int]) -> bool:
    """Return whether a 4-D shape is more plausible as (B, H, W, C) than as (B, C, H, W)."""
    _, height, width, channels = shape
    if max(width, channels) < _MIN_NHWC_CHANNELS:
        return False
    if height == width:
        return channels != width
    return max(height, width) <= 2 * min(height, width) and channels >= 3 * max(height, width)


def _permits_nhwc(shape: Sequence[int]) -> bool:
    """Return whether a 4-D shape is plausible as (B, H, W, C), and is not a square NCHW map."""
    _, height, width, channels = shape
    has_image_proportions = max(height, width) < _MAX_ASPECT_RATIO * min(height, width)
    return has_image_proportions and _MIN_NHWC_CHANNELS <= channels != width


def _check_default_layout(student: Tensor) -> None:
    if student.ndim != 4 or _resembles_nhwc(student.shape):
        examples = {3: "'NLC' or 'NCL'", 4: "'NHWC' or 'NCHW'", 5: "'NCDHW' or 'NDHWC'"}
        if student.ndim not in examples:
            check_shape("student", student, "BCHW")
        raise ValueError(
            f"layout must be given for student of shape {tuple(student.shape)}, whose channel "
            f"dimension is ambiguous; pass {examples[student.ndim]}"
        )
    # Not an error: release 0.1.0 accepted these shapes. A warning would break a compiled graph.
    if not torch.compiler.is_compiling() and _permits_nhwc(student.shape):
        warnings.warn(
            f"student of shape {tuple(student.shape)} is read as 'NCHW', with {student.shape[1]} "
            "channels, but could be 'NHWC'. Pass layout to select one.",
            stacklevel=1,
        )


@trace_as_leaf
def feature_kd_loss(
    student: Tensor,
    teacher: Tensor,
    *,
    temperature: float = 1.0,
    layout: LayoutName | None = None,
    num_prefix_tokens: int = 0,
    reduction: Reduction = "mean",
) -> Tensor:
    """Compute :class:`FeatureKDLoss`, which gives the formula, the arguments and the shapes.

    Example:
        >>> feature_kd_loss(torch.eye(2), torch.zeros(2, 2), temperature=2.0)
        tensor(0.0309)
    """
    check_positive("temperature", temperature)
    is_pooled = getattr(student, "ndim", 0) <= 2
    if is_pooled:
        check_shape("student", student, "BLC" if num_prefix_tokens else "BC")
    check_shape("teacher", teacher, student.shape)
    check_floating("student", student)
    logits, targets = promote_to_float32(student), promote_to_float32(teacher.detach())
    position_count, batch_dim = 1, 0
    if not is_pooled:
        if layout is None:
            _check_default_layout(student)
        is_default = layout is None and not num_prefix_tokens
        axes = _DEFAULT_LAYOUT if is_default else Layout(layout or "NCHW", num_prefix_tokens)
        axes.check(student)
        position_count, batch_dim = axes.count_positions(student), axes.batch_dim
        logits = axes.positions(logits).movedim(axes.channel_dim, -1)
        targets = axes.positions(targets).movedim(axes.channel_dim, -1)
    if logits.shape[-1] < 2:
        raise ValueError(f"student must have at least 2 channels, got {logits.shape[-1]}")
    if temperature != 1:
        logits, targets = logits / temperature, targets / temperature
    teacher_log_probs = targets.log_softmax(-1)
    terms = teacher_log_probs.exp() * (teacher_log_probs - logits.log_softmax(-1))
    if reduction == "none":
        terms = terms.movedim(batch_dim, 0).flatten(1).sum(1)
    # The mean of the terms also divides by the number of channels.
    scale = logits.shape[-1] if reduction == "mean" else 1 / position_count
    return reduce_losses(terms, reduction, student, scale)


class FeatureKDLoss(PerSampleLoss):
    r"""A knowledge distillation (KD) loss that makes one feature map match another (DEBUG Eq. 11).

    At each position, a softmax over the channels turns the student's features :math:`s` and the
    teacher's features :math:`t` into distributions. The loss is their Kullback-Leibler divergence:

    .. math::
        L = \frac{1}{N} \sum_{n} \mathrm{KL}\big(
            \mathrm{softmax}(t_n / \tau) \,\|\, \mathrm{softmax}(s_n / \tau)\big)

    :math:`n` runs over a sample's :math:`N` positions or tokens. The teacher :math:`t` gets no
    gradient, and there is no :math:`\tau^2` factor.

    Args:
        temperature: the softmax temperature, :math:`\tau`.
        layout: the order of the dimensions, as in :class:`StyleLayer`, such as ``"NHWC"`` for Swin
            or ``"NLC"`` for a ViT. Without it, maps are read as ``"NCHW"``, as elsewhere in torch.
            A shape that is more plausible as ``"NHWC"``, such as :math:`(B, 7, 7, 768)`, then
            raises ``ValueError``. One that fits both, such as :math:`(B, 56, 80, 96)`, emits a
            warning, except in compiled code or where the last two sizes are equal.
        num_prefix_tokens: the number of leading class or register tokens, which the loss excludes.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.

    Shape:
        - Input: student and teacher, both in ``layout`` or both pooled to :math:`(B, C)`.
        - Output: a scalar, or :math:`(B)`.

    Example:
        >>> FeatureKDLoss()(torch.tensor([[2.0, 0.0]]), torch.tensor([[0.0, 0.0]]))
        tensor(0.4338)
        >>> tokens = torch.tensor([[[9.0, 0.0], [2.0, 0.0]]])
        >>> FeatureKDLoss(layout="NLC", num_prefix_tokens=1)(tokens, torch.zeros(1, 2, 2))
        tensor(0.4338)
    """

    def __init__(
        self,
        temperature: float = 1.0,
        *,
        layout: LayoutName | None = None,
        num_prefix_tokens: int = 0,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        check_positive("temperature", temperature)
        Layout(layout or "NCHW", num_prefix_tokens)  # validates both
        self.temperature = temperature
        self.layout: LayoutName | None = layout
        self.num_prefix_tokens = num_prefix_tokens

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        return feature_kd_loss(
            student,
            teacher,
            temperature=self.temperature,
            layout=self.layout,
            num_prefix_tokens=self.num_prefix_tokens,
            reduction=self.reduction,
        )

    def extra_repr(self) -> str:
        return (
            f"temperature={self.temperature}, layout={self.layout!r}, "
            f"num_prefix_tokens={self.num_prefix_tokens}, {super().extra_repr()}"
        )
