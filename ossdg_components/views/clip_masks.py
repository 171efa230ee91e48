"""Class-aware foreground masks from CLIP."""

import hashlib
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._checks import check_floating, check_shape, disable_autocast
from .._extras import require_extra
from .mask_cache import guard_model_loading, prepare_model_input

BACKGROUND_WORDS = (
    "background",
    "sky",
    "grass",
    "ground",
    "tree",
    "water",
    "wall",
    "floor",
    "road",
    "mountain",
    "table top",
    "cloth",
    "blank paper",
)
TEMPLATES = ("a photo of a {}.", "a painting of a {}.", "a drawing of a {}.", "a {} in the scene.")


class ClipMasker:
    r"""Computes foreground masks from class names, with CLIP (MaskCLIP; Zhou et al., ECCV 2022).

    Each patch skips the last attention layer's queries and keys, and goes through its value and
    output projections, the final norm and the projection. The cosines with the text embeddings
    are upsampled, and a pixel is foreground where the image's class beats every background word:

    .. math:: m = \big[\cos(v, t_\text{class}) > \max_b \cos(v, t_b)\big]

    No other class's name enters a prompt. The weights load on first use, so a full
    :class:`MaskCache` never loads them. Needs the ``train`` extra.

    Args:
        model: the name of an open_clip ViT.
        pretrained: its weights, as an open_clip tag or a file.
        background: the words that describe the background. A word that equals the image's class
            name is skipped.

    Shape:
        - Input: images :math:`(B, 3, H, W)` in :math:`[0, 1]`, and :math:`B` class names.
        - Output: boolean :math:`(B, 1, H, W)` on the images' device; true is foreground.

    Example:
        >>> masker = ClipMasker()  # the first call downloads the weights
        >>> masker(torch.rand(2, 3, 224, 224), ["dog", "guitar"]).shape  # doctest: +SKIP
        torch.Size([2, 1, 224, 224])
    """

    def __init__(
        self,
        model: str = "ViT-B-16-quickgelu",
        *,
        pretrained: str = "openai",
        background: Sequence[str] = BACKGROUND_WORDS,
    ) -> None:
        if isinstance(background, str) or len(set(background)) < 2:
            raise ValueError(f"background must list two or more words, got {background!r}")
        self.model = model
        self.pretrained = pretrained
        self.background = tuple(background)
        self._text_embeddings: dict[str, Tensor] = {}

    @property
    def fingerprint(self) -> str:
        """Everything besides the image and its class that determines a mask."""
        weights = self.pretrained
        if os.path.isfile(weights):
            with open(weights, "rb") as file:
                weights = hashlib.file_digest(file, "sha256").hexdigest()
        return repr(("clip", self.model, weights, self.background, TEMPLATES))

    @torch.no_grad()
    def __call__(self, images: Tensor, class_names: Sequence[str]) -> Tensor:
        check_shape("images", images, (len(class_names), 3, "H", "W"))
        check_floating("images", images)
        self._clip.to(images.device)
        embedded = self._embed_patches(images)
        with disable_autocast(images):  # the cosines differ by less than 16 bits resolve
            pairs = zip(embedded, class_names, strict=True)
            return torch.stack([self._compute_mask(*pair, images.shape[2:]) for pair in pairs])

    def _compute_mask(self, patches: Tensor, class_name: str, size: Sequence[int]) -> Tensor:
        word = class_name.replace("_", " ").lower()
        words = [word, *(other for other in self.background if other != word)]
        texts = torch.stack([self._embed_text(text).to(patches) for text in words])
        cosines = torch.einsum("wd,yxd->wyx", texts, patches)
        cosines = F.interpolate(cosines[None], tuple(size), mode="bilinear")[0]
        return cosines[:1] > cosines[1:].amax(0)

    @cached_property
    def _clip(self) -> Any:
        with require_extra():
            import open_clip
        config = open_clip.get_pretrained_cfg(self.model, self.pretrained)
        with guard_model_loading(self.model):
            clip = open_clip.create_model(
                self.model,
                pretrained=self.pretrained,
                require_pretrained=True,
                force_quick_gelu=config.get("quick_gelu", False),  # as the weights were trained
            )
        return clip.eval()

    def _embed_text(self, word: str) -> Tensor:
        import open_clip

        if word not in self._text_embeddings:
            tokens = open_clip.get_tokenizer(self.model)([t.format(word) for t in TEMPLATES])
            prompts = self._clip.encode_text(tokens.to(self._clip.logit_scale.device), True)
            self._text_embeddings[word] = F.normalize(prompts.mean(0), dim=0)
        return self._text_embeddings[word]

    def _embed_patches(self, images: Tensor) -> Tensor:
        tower = self._clip.visual
        blocks = tower.transformer.resblocks
        (patches,) = tower.forward_intermediates(
            prepare_model_input(images, tower.image_size, tower.preprocess_cfg),
            indices=[len(blocks) - 2],
            stop_early=True,
            intermediates_only=True,
            output_fmt="NLC",
        )["image_intermediates"]
        attention, width = blocks[-1].attn, patches.shape[-1]
        values = F.linear(
            blocks[-1].ln_1(patches),
            attention.in_proj_weight[-width:],
            attention.in_proj_bias[-width:],
        )
        embedded = tower.ln_post(attention.out_proj(values)) @ tower.proj
        return F.normalize(embedded.unflatten(1, tower.grid_size).float(), dim=-1)
