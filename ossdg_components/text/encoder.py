"""The text encoders that match the recommended image encoders."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from .._checks import check_choice
from .._extras import explain_download_errors, require_extra
from .._progress import create_progress_bar
from ..images.feature_cache import FeatureCache

type _ModelAndTokenizer = tuple[Callable[[Tensor], Tensor], Callable[[list[str]], Tensor]]

_BATCH_SIZE = 16
_CACHE_VERSION = 2
_CLIP_LENGTH_RATIO = 2.55  # of an image's features to their projection; its deviation is 0.12
_OFFLINE_ADVICE = "set use_names to false"


@dataclass(frozen=True)
class _Tower:
    repository: str
    template: str
    is_siglip: bool = False


_TOWERS = {
    "vit_base_patch16_siglip_224.v2_webli": _Tower("timm/ViT-B-16-SigLIP2", "{}", is_siglip=True),
    "vit_base_patch32_clip_quickgelu_224.openai": _Tower(
        "timm/vit_base_patch32_clip_224.openai", "a photo of a {}."
    ),
}


class TextEncoder:
    """Embeds text in the feature space of an image-text model, such as SigLIP 2 or CLIP.

    The dot product of an embedding and an image's features measures how well the two match.
    Embeddings are cached on disk with the image features. The text encoder's weights are loaded
    only for text that is not cached, from the same file as the backbone's. It needs the ``train``
    extra.

    Args:
        backbone: the timm name of the image encoder, one of :attr:`backbones`.

    Example:
        >>> encoder = TextEncoder("vit_base_patch16_siglip_224.v2_webli")
        >>> encoder.load_nouns().shape
        torch.Size([3072, 768])
        >>> encoder.embed(["dog", "a rusty pipe"]).shape  # downloads weights  # doctest: +SKIP
        torch.Size([2, 768])
    """

    backbones = tuple(_TOWERS)
    """The names of the backbones whose text encoder is supported."""

    def __init__(self, backbone: str) -> None:
        check_choice("backbone", backbone, self.backbones)
        self.backbone, self._tower = backbone, _TOWERS[backbone]
        self.noun_path = Path(__file__).with_name("nouns") / f"{backbone}.safetensors"

    def embed(self, texts: Sequence[str]) -> Tensor:
        """Return embeddings :math:`(T, D)` of one or more texts, on the CPU.

        Their product with unit-length features is the model's cosine, for CLIP to within about 5%.
        Do not normalise them: CLIP's are mapped back through its image projection, which the
        backbone lacks, and differ in length.
        """
        if isinstance(texts, str) or not texts:
            raise ValueError(f"texts must be a non-empty list of strings, got {texts!r}")
        prompts = [self._tower.template.format(text) for text in texts]
        cache, keys = (
            FeatureCache(repr((self._tower, _CACHE_VERSION))),
            [ascii(prompt) for prompt in prompts],
        )
        rows: list[Any] = cache.read(keys)
        if missing := [index for index, row in enumerate(rows) if row is None]:
            with create_progress_bar("class names", len(missing)) as progress_bar:
                for indices in batched(missing, _BATCH_SIZE, strict=False):
                    embeddings = self._encode([prompts[index] for index in indices]).numpy()
                    cache.write([keys[index] for index in indices], embeddings)
                    for index, row in zip(indices, embeddings, strict=True):
                        rows[index] = row
                    progress_bar.update(len(indices))
        return torch.from_numpy(np.stack(rows))

    def load_nouns(self) -> Tensor:
        """Return the embeddings of 3,072 WordNet nouns, which come with the package."""
        tensors = load_file(self.noun_path)
        return tensors["mean"] + tensors["scale"] * tensors["offsets"]

    @torch.no_grad()
    def _encode(self, prompts: list[str]) -> Tensor:
        model, tokenize = self._model_and_tokenizer
        # A directory name may hold surrogates, which no tokenizer accepts.
        tokens = tokenize([prompt.encode(errors="replace").decode() for prompt in prompts])
        with torch.autocast("cpu", enabled=False):
            embeddings: Tensor = model(tokens)
        return embeddings

    @cached_property
    def _model_and_tokenizer(self) -> _ModelAndTokenizer:
        from huggingface_hub import hf_hub_download

        download = partial(hf_hub_download, self._tower.repository)
        load = _load_siglip if self._tower.is_siglip else _load_clip
        with explain_download_errors(self._tower.repository, _OFFLINE_ADVICE), require_extra():
            return load(download)


def split_class_name(name: str) -> str:
    """Separate the words of a directory name, and drop a leading index such as ``001.``."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|[_\-./]+", " ", name)
    return " ".join(re.sub(r"^\d+ +(?=[^\W\d]{3})", "", words).lower().split())


def _load_weights(model: nn.Module, path: str, prefix: str) -> None:
    with safe_open(path, "pt") as file:
        weights = {name: file.get_tensor(prefix + name).float() for name in model.state_dict()}
    model.load_state_dict(weights, assign=True)
    model.eval()


def _load_siglip(download: Callable[[str], str]) -> _ModelAndTokenizer:
    from open_clip.tokenizer import canonicalize_text
    from open_clip.transformer import TextTransformer
    from tokenizers import Tokenizer

    context_length = 64  # it attends to the padding too, so a shorter context changes the result
    with torch.device("meta"):
        model = TextTransformer(
            context_length=context_length,
            vocab_size=256_000,
            width=768,
            heads=12,
            output_dim=768,
            no_causal_mask=True,
            pool_type="last",
            proj_bias=True,
            act_layer=partial(nn.GELU, approximate="tanh"),
            norm_layer=partial(nn.LayerNorm, eps=1e-6),
        )
    tokenizer = Tokenizer.from_file(download("tokenizer.json"))
    tokenizer.enable_padding(length=context_length, pad_id=0)
    tokenizer.enable_truncation(context_length)

    def tokenize(prompts: list[str]) -> Tensor:
        return torch.tensor([tokenizer.encode(canonicalize_text(text)).ids for text in prompts])

    _load_weights(model, download("open_clip_model.safetensors"), "text.")
    return lambda tokens: F.normalize(model(tokens)), tokenize


def _load_clip(download: Callable[[str], str]) -> _ModelAndTokenizer:
    from open_clip.tokenizer import SimpleTokenizer
    from open_clip.transformer import QuickGELU, TextTransformer

    with torch.device("meta"):
        model = TextTransformer(act_layer=QuickGELU)
    model.attn_mask = nn.Transformer.generate_square_subsequent_mask(model.context_length)
    tokenizer = SimpleTokenizer()

    def tokenize(prompts: list[str]) -> Tensor:
        tokens: Tensor = tokenizer(prompts)
        # Attention is causal, so the padding after the last end token has no effect.
        return tokens[:, : int(tokens.argmax(1).max()) + 1]

    _load_weights(model, path := download("open_clip_model.safetensors"), "")
    with safe_open(path, "pt") as file:
        projection = _CLIP_LENGTH_RATIO * file.get_tensor("visual.proj").float()
    return lambda tokens: F.normalize(model(tokens)) @ projection.T, tokenize
