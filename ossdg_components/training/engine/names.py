"""The text that a run knows its classes by."""

from collections.abc import Sequence

from ...data.class_names import format_names, match_names
from ...openset import NameScore
from ...text.encoder import TextEncoder, split_class_name
from ..config.settings import Settings


def list_class_texts(
    settings: Settings, backbone_name: str, class_names: Sequence[str]
) -> list[str] | None:
    """Return each class's description or name, or None if the run cannot use text."""
    has_text_tower = backbone_name in TextEncoder.backbones and settings.pretrained is True
    if not (settings.use_names and settings.frozen and has_text_tower):
        if settings.descriptions or settings.reject or settings.score == "names":
            raise ValueError(
                "descriptions, reject and the score 'names' need use_names, frozen_stages 'all', "
                f"pretrained true and one of the backbones {', '.join(TextEncoder.backbones)}"
            )
        return None
    descriptions = settings.descriptions or {}
    spellings = match_names(descriptions, class_names)
    if unmatched := [repr(name) for name in descriptions if name not in spellings]:
        raise ValueError(
            f"descriptions has {format_names(unmatched)}, but the known classes are "
            f"{format_names(class_names)}"
        )
    texts = {spellings[name]: text for name, text in descriptions.items()}
    return [texts.get(name) or split_class_name(name) for name in class_names]


def build_name_score(backbone_name: str, texts: Sequence[str], reject: Sequence[str]) -> NameScore:
    encoder = TextEncoder(backbone_name)
    embeddings, class_count = encoder.embed([*texts, *reject]), len(texts)
    rejects = embeddings[class_count:] if reject else None
    return NameScore(embeddings[:class_count], encoder.load_nouns(), rejects, normalize=False)
