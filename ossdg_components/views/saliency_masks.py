"""Class-agnostic foreground masks from patch features, by default those of DINOv2."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._checks import check_floating, check_shape, disable_autocast
from .mask_cache import guard_model_loading, prepare_model_input

_MODEL = "vit_small_patch14_dinov2.lvd142m"
_SIZE, _GRID = 224, 16


class SaliencyMasker:
    r"""Computes foreground masks without class names, for the variant in DEBUG's Table X.

    Each patch embedding :math:`v` of DINOv2-S is compared with the mean patch of the image's
    border, :math:`b`, and with :math:`f`, the mean of the quarter of patches least like it:

    .. math:: m = \big[\cos(v, f) > \cos(v, b)\big]

    It suits images with one object that does not fill the frame. The weights load on first use.

    Shape:
        - Input: images :math:`(B, 3, H, W)` in :math:`[0, 1]`. Class names are ignored.
        - Output: boolean :math:`(B, 1, H, W)`; true is foreground.

    Example:
        >>> masker = SaliencyMasker()  # the first call downloads the weights
        >>> masker(torch.rand(2, 3, 224, 224)).shape  # doctest: +SKIP
        torch.Size([2, 1, 224, 224])
    """

    fingerprint = repr(("saliency", _MODEL, _SIZE))

    @torch.no_grad()
    def __call__(self, images: Tensor, class_names: Sequence[str] = ()) -> Tensor:
        check_shape("images", images, ("B", 3, "H", "W"))
        check_floating("images", images)
        model = self._model.to(images.device)
        tokens = model.forward_features(prepare_model_input(images, _SIZE, model.pretrained_cfg))
        feature_map = tokens[:, model.num_prefix_tokens :].mT.unflatten(2, (_GRID, _GRID))
        return compute_saliency_masks(feature_map, images.shape[2:])

    @cached_property
    def _model(self) -> Any:
        import timm

        with guard_model_loading(_MODEL):
            return timm.create_model(_MODEL, pretrained=True, img_size=_SIZE).eval()


def compute_saliency_masks(feature_map: Tensor, size: Sequence[int]) -> Tensor:
    """Return :class:`SaliencyMasker`'s masks ``(B, 1, *size)`` for any map ``(B, C, H, W)``.

    A map without interior positions cannot locate an object, so all of it is foreground.
    """
    batch_size, _, height, width = feature_map.shape
    if min(height, width) < 3:
        return feature_map.new_ones((batch_size, 1, *size), dtype=torch.bool)
    with disable_autocast(feature_map):
        patches = F.normalize(feature_map.flatten(2).mT.float(), dim=2)
        border = F.pad(patches.new_zeros(height - 2, width - 2), (1, 1, 1, 1), value=1.0)
        border_similarity = _compute_cosine_similarity(patches, border.flatten())
        is_dissimilar = border_similarity <= border_similarity.quantile(0.25, 1, keepdim=True)
        margin = _compute_cosine_similarity(patches, is_dissimilar) - border_similarity
        return F.interpolate(margin.view(-1, 1, height, width), size, mode="bilinear") > 0


def _compute_cosine_similarity(patches: Tensor, selected: Tensor) -> Tensor:
    """Each patch's cosine with the mean of the selected patches."""
    center = F.normalize((patches * selected[..., None]).sum(1, keepdim=True), dim=2)
    return (patches * center).sum(2)
