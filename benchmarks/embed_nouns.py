"""Write the noun embeddings that the package ships: ``python -m benchmarks.embed_nouns``.

The nouns are WordNet lemmas (Princeton University) of ImageNet-12k's classes (Deng et al., 2009),
as timm lists them. It takes about seven minutes on one core.
"""

from zlib import crc32

import torch
from safetensors.torch import save_file
from timm.data import ImageNetInfo
from torch import Tensor

from ossdg_components import TextEncoder

NOUN_COUNT = 3072


def list_nouns() -> list[str]:
    """Return a fixed pseudo-random sample of the classes' first lemmas."""
    descriptions = ImageNetInfo("imagenet-12k").label_descriptions()
    nouns = {description.split(",")[0].lower() for description in descriptions}
    return sorted(nouns, key=lambda noun: (crc32(noun.encode()), noun))[:NOUN_COUNT]


def quantize_embeddings(embeddings: Tensor) -> dict[str, Tensor]:
    """Return int8 offsets from the mean, with a scale for each column."""
    mean = embeddings.mean(0)
    scale = (embeddings - mean).abs().amax(0) / 63  # 7 bits, which compress better than 8
    offsets = ((embeddings - mean) / scale).round().to(torch.int8)
    return {"mean": mean, "scale": scale, "offsets": offsets}


if __name__ == "__main__":
    for backbone in TextEncoder.backbones:
        encoder = TextEncoder(backbone)
        save_file(quantize_embeddings(encoder.embed(list_nouns())), encoder.noun_path)
