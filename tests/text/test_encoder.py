import pytest
import timm
import torch
import torch.nn.functional as F

from benchmarks.embed_nouns import NOUN_COUNT, list_nouns, quantize_embeddings
from ossdg_components import TextEncoder
from ossdg_components.text.encoder import split_class_name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("SeaLake", "sea lake"),
        ("rolled-in_scale", "rolled in scale"),
        ("001.Black_footed_Albatross", "black footed albatross"),
        ("7", "7"),
        ("10_mm", "10 mm"),
        ("长颈鹿", "长颈鹿"),
    ],
)
def test_split_class_name(name, expected):
    assert split_class_name(name) == expected


@pytest.mark.parametrize("backbone", TextEncoder.backbones)
def test_shipped_nouns_have_the_width_of_the_backbone(backbone):
    with torch.device("meta"):
        model = timm.create_model(backbone, num_classes=0)
        num_features = model(torch.zeros(1, 3, 224, 224)).shape[1]
    nouns = TextEncoder(backbone).load_nouns()
    assert nouns.shape == (NOUN_COUNT, num_features)
    assert len(set(list_nouns())) == NOUN_COUNT
    assert 0.8 < nouns.norm(dim=1).mean() < 1.01


def test_quantized_embeddings_keep_their_direction():
    embeddings = F.normalize(1 + torch.randn(100, 64))
    parts = quantize_embeddings(embeddings)
    restored = parts["mean"] + parts["scale"] * parts["offsets"]
    assert F.cosine_similarity(restored, embeddings).min() > 0.999


def test_invalid_arguments_raise_value_error():
    with pytest.raises(ValueError, match="backbone must be one of"):
        TextEncoder("resnet18")
    with pytest.raises(ValueError, match="non-empty list"):
        TextEncoder(TextEncoder.backbones[0]).embed("dog")
