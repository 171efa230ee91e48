import zlib

import pytest
import timm
import torch
import torch.nn.functional as F

from ossdg_components import TextEncoder
from ossdg_components.data import DEMO_KNOWN
from ossdg_components.text import encoder as text_encoder
from ossdg_components.training import load_run, make_settings
from ossdg_components.training.engine import backbone

NUM_FEATURES = 64


@pytest.fixture
def embedded_texts(monkeypatch):
    """Give test_vit pretrained weights and a text encoder, and list the embedded texts."""
    texts = []

    def encode(self, prompts):
        texts.extend(prompts)
        generators = (torch.Generator().manual_seed(zlib.crc32(p.encode())) for p in prompts)
        return F.normalize(
            torch.stack([torch.randn(NUM_FEATURES, generator=g) for g in generators])
        )

    def create_model(name, arguments):
        torch.manual_seed(0)
        return timm.create_model(name, **arguments)

    monkeypatch.setitem(text_encoder._TOWERS, "test_vit", text_encoder._Tower("test", "{}"))
    monkeypatch.setattr(TextEncoder, "backbones", ("test_vit",))
    monkeypatch.setattr(TextEncoder, "_encode", encode)
    monkeypatch.setattr(TextEncoder, "load_nouns", lambda self: torch.eye(NUM_FEATURES))
    monkeypatch.setattr(backbone, "create_pretrained_model", create_model)
    return texts


def test_probe_without_text_tower_reports_estimates(train_frozen):
    run = train_frozen("run", "probe")
    assert run.classifier.threshold == 0.5
    assert not run.classifier.unknown_score.name_score.names.numel()
    assert run.history["validations"][-1]["accuracy"] > 0.6
    estimates = run.history["calibration"]
    assert estimates["known_rejected"] < estimates["unknown_caught"]


def test_text_is_embedded_once_and_saved_in_the_run(train_frozen, embedded_texts, digits):
    first, *others = DEMO_KNOWN
    settings = {"pretrained": True, "descriptions": {first.upper(): "a ring"}, "reject": "a cat"}
    run = train_frozen("first", "probe", **settings)
    assert embedded_texts == ["a ring", *others, "a cat"]
    train_frozen("second", "probe", **settings)
    loaded = load_run(run.directory, device="cpu", precision="32-true")
    assert list(loaded.predict(digits / "faded")) == list(run.predict(digits / "faded"))
    assert len(embedded_texts) == len(DEMO_KNOWN) + 1
    assert loaded.classifier.unknown_score.name_score.rejects.shape == (1, NUM_FEATURES)


def test_use_names_false_embeds_nothing(train_frozen, embedded_texts):
    train_frozen("run", "probe", pretrained=True, use_names=False)
    assert not embedded_texts


def test_description_of_unknown_class_raises_value_error(train_frozen, embedded_texts):
    with pytest.raises(ValueError, match="descriptions has 'cat', but the known classes"):
        train_frozen("run", "probe", pretrained=True, descriptions={"cat": "a pet"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reject": ["a cat"]}, "one of the backbones"),
        ({"score": "names"}, "one of the backbones"),
        ({"reject": ["a cat"], "score": "ridge"}, "reject needs the score"),
        ({"reject": [" "]}, "must not hold empty text"),
        ({"frozen_stages": 1}, "probe needs frozen_stages 'all'"),
    ],
)
def test_settings_without_effect_raise_value_error(train_frozen, settings, message):
    with pytest.raises(ValueError, match=message):
        train_frozen("run", "probe", **settings)


@pytest.mark.parametrize("preset", ["best", "quick"])
def test_every_preset_has_a_text_tower(preset):
    assert make_settings("probe", preset).backbone in TextEncoder.backbones


@pytest.mark.parametrize(("settings", "texture_count"), [({}, 128), ({"score": "ridge"}, 0)])
def test_loaded_run_decides_from_its_pooled_features(train_frozen, digits, settings, texture_count):
    run = train_frozen("run", "probe", **settings)
    classifier = run.classifier
    assert classifier.unknown_score.num_texture_features == texture_count
    prediction, pooled = next(run.batches([str(path) for path in digits.glob("faded/0/*")]))
    assert pooled.shape[1] == classifier.encoder.num_features == NUM_FEATURES + texture_count
    torch.testing.assert_close(classifier.decide(pooled), prediction)
    torch.testing.assert_close(classifier.head(pooled), prediction.logits)
