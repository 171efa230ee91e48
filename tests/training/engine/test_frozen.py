"""Frozen backbones with cached features, and calibrating a run's score."""

import shutil

import pytest
import timm
import torch
from torch.testing import assert_close

from ossdg_components import TimmEncoder, insert_style_aug
from ossdg_components.data import DEMO_KNOWN, read_labelled
from ossdg_components.methods import KASE
from ossdg_components.methods.scores import SCORES
from ossdg_components.training import evaluate, make_settings
from tests.support.runs import Plain, assert_same_run

pytestmark = pytest.mark.filterwarnings("ignore:The run may have collapsed")


@pytest.fixture
def encoded(monkeypatch):
    """The sizes of the batches that reach an encoder, leaving out its probes of one blank image."""
    sizes, forward = [], TimmEncoder.forward

    def count_images(self, images):
        sizes.append(len(images) if images.any() else 0)
        return forward(self, images)

    monkeypatch.setattr(TimmEncoder, "forward", count_images)
    return sizes


def test_each_image_is_encoded_once_and_the_backbone_is_unchanged(train_frozen, encoded, tmp_path):
    first = train_frozen("a", score="ridge", edge_maps=2, report=True)
    assert sum(encoded) == 4 * 12 + 4 * 2
    assert_same_run(train_frozen("b", score="ridge", edge_maps=2), first)
    assert sum(encoded) == 4 * 12 + 4 * 2
    start = torch.load(tmp_path / "vit.pth")
    for name, saved in first.classifier.encoder.model.state_dict().items():
        assert name == "pos_embed" or torch.equal(saved, start[name])  # resampled for the size


def test_changed_weights_or_pixels_invalidate_cached_features(
    train_frozen, encoded, digits, tmp_path
):
    source = shutil.copytree(digits / "paper", tmp_path / "source")
    train_frozen("a", "erm", source)
    shutil.copy(next((digits / "faded" / "0").iterdir()), next((source / "0").iterdir()))
    train_frozen("b", "erm", source)
    assert sum(encoded) == 48 + 1
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "vit.pth")
    train_frozen("c", "erm", source)
    assert sum(encoded) == 48 + 1 + 48


def test_training_on_cached_features_equals_training_on_images(train_frozen, digits):
    def build_image_method(classifier):
        classifier.encoder.requires_grad_(False)
        return Plain(classifier)

    cached = train_frozen("a", Plain, preset="best", score="ridge")
    plain = train_frozen("b", build_image_method, preset="best", score="ridge", frozen_stages=0)
    assert_close(cached.classifier.state_dict(), plain.classifier.state_dict(), atol=1e-3, rtol=0)
    fresh = evaluate(cached, digits / "faded")
    cached.cache_features = True
    assert_close(evaluate(cached, digits / "faded").scores, fresh.scores)


@pytest.mark.parametrize("stages", [-1, 0])
def test_frozen_stages_selects_the_fine_tuned_blocks(stages, train_frozen, tmp_path):
    saved = train_frozen("a", frozen_stages=stages).classifier.encoder.model.state_dict()
    start = torch.load(tmp_path / "vit.pth")
    names = [f"blocks.{block}.attn.qkv.weight" for block in range(6)]
    moved = [not torch.equal(saved[name], start[name]) for name in names]
    assert moved == [stages == 0] * 5 + [True]


def test_kase_on_features_resumes_and_its_score_does_not_affect_the_head(
    train_frozen, digits, interrupt_at_call
):
    unbroken = train_frozen("a", "kase", target=digits / "faded")
    binary = train_frozen("b", "kase", target=digits / "faded", score="binary")
    assert torch.equal(binary.classifier.head[-1].weight, unbroken.classifier.head[-1].weight)
    assert unbroken.history["losses"][-1]["consistency"] > 0
    with interrupt_at_call(KASE, "after_step", 8):
        train_frozen("c", "kase", target=digits / "faded")
    assert_same_run(train_frozen("c", "kase", target=digits / "faded"), unbroken)


@pytest.mark.parametrize("score", sorted(SCORES.keys() - {"binary", "names", "unknown_class"}))
def test_every_score_is_saved_with_its_threshold(score, train_tiny, digits, tmp_path):
    run = train_tiny(
        tmp_path,
        "dsu-ova" if score == "ova" else "debug",
        score=score,
        steps=40,
        validation_share=0.4,
    )
    result = evaluate(run, digits / "paper")
    assert run.classifier.score == score
    assert result.metrics.acc_known > 0.7
    assert result.auroc > 0.7


def test_source_classes_outside_known_are_excluded_from_training(train_frozen, digits):
    images = read_labelled(digits / "paper")
    only_known = images.only(DEMO_KNOWN)
    assert_same_run(train_frozen("a", source=images), train_frozen("b", source=only_known))


def test_frozen_backbone_rejects_what_needs_images(train_frozen):
    def insert_layers(classifier):
        insert_style_aug(classifier.encoder.model)

    for method, options in (("dsu-ova", {}), (insert_layers, {}), ("erm", {"flip": True})):
        with pytest.raises(ValueError, match=r"needs images.*'quick'"):
            train_frozen("a", method, preset="best", **options)
    with pytest.raises(ValueError, match="without pretrained weights"):
        train_frozen("a", pretrained=False)
    with pytest.raises(ValueError, match="'halfway' needs a score up to 1"):
        train_frozen("a", score="energy", threshold="halfway")


def test_default_preset_depends_on_the_method():
    frozen = [make_settings(name).frozen for name in ("debug", "erm", "kase", "dsu-ova", Plain)]
    assert frozen == [True, True, True, False, False]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("score", ["ridge", "neighbour"])
def test_classifier_decision_exports_to_onnx(score, train_tiny, digits, tmp_path):
    from onnxruntime import InferenceSession

    run, file = train_tiny(tmp_path / "run", score=score, steps=40), tmp_path / "model.onnx"
    pixels = run.preprocessing.load(sorted(digits.glob("[fp]*/*/*.png")))  # paper and faded
    images = run.preprocessing.normalise(pixels).contiguous()
    torch.onnx.export(run.classifier, (images[:2],), file, dynamic_shapes=({0: "B"},))
    labels, scores, _ = InferenceSession(file).run(None, {"images": images.numpy()})
    expected = run.classifier(images)
    assert_close(torch.tensor(scores), expected.scores.detach(), atol=1e-4, rtol=0)
    clear = (expected.scores - run.classifier.threshold).abs() > 1e-4
    assert torch.equal(torch.tensor(labels)[clear], expected.labels[clear])
    assert {-1, 0} <= set(labels.tolist())


def test_train_rejects_incompatible_settings(train_tiny, tmp_path):
    with pytest.raises(ValueError, match="does not train the head that the score 'ova' reads"):
        train_tiny(tmp_path / "a", score="ova")  # its positives are edge maps
    with pytest.raises(ValueError, match="distort cannot be combined with masks"):
        train_tiny(tmp_path / "b", distort=True)


def test_resume_rejects_a_changed_weights_file(train_frozen, tmp_path, interrupt_at_call):
    with interrupt_at_call(Plain, "after_step", 8):
        train_frozen("run", Plain, preset="best")
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "vit.pth")
    with pytest.raises(FileExistsError, match="backbone weights was"):
        train_frozen("run", Plain, preset="best")
