import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from ossdg_components import CombinedScore, NameScore, Score
from ossdg_components.methods.scores import SCORES, build_score
from ossdg_components.training import load_run
from ossdg_components.training.runs import export, serving

RELEASED_RUNS = Path(__file__).parents[2] / "released/0.1.0/runs"


@pytest.fixture(scope="module")
def images(paths):
    return np.stack([Image.open(path).convert("RGB").resize((75, 50)) for path in paths])


def assert_matches_run(outputs, run, images):
    labels, scores, probabilities = map(np.asarray, outputs)
    results = run.classify(images)
    assert [run.class_names[i] if i >= 0 else None for i in labels] == [r.label for r in results]
    assert scores == pytest.approx([result.score for result in results], abs=2e-3)
    expected = np.array([list(result.probabilities.values()) for result in results])
    assert probabilities == pytest.approx(expected, abs=2e-3)


def reject_half(run, images):
    scores = np.sort([result.score for result in run.classify(images)])
    run.classifier.threshold = float(scores[14:16].mean())


@given(st.integers(1, 120), st.integers(1, 120))
def test_resize_is_within_one_level_of_pillow(height, width):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    expected = np.array(Image.fromarray(pixels).resize((32, 32), Image.Resampling.BILINEAR))
    actual = serving.resize_like_pillow(torch.from_numpy(pixels).permute(2, 0, 1)[None], 32)
    assert np.abs(actual[0].permute(1, 2, 0).numpy() - expected).max() <= 1


def test_onnx_file_is_self_contained_and_replaces_an_earlier_export(ossdg, run, images, tmp_path):
    ossdg("export", run.directory, "--out", path := tmp_path / "model.onnx")
    reject_half(run, images)
    run.export(path)
    assert list(tmp_path.iterdir()) == [path]
    assert sys.prefix.encode() not in path.read_bytes()
    session = onnxruntime.InferenceSession(path.read_bytes())
    (argument,) = session.get_inputs()
    assert (argument.name, argument.type, argument.shape) == (
        "images",
        "tensor(uint8)",
        ["N", "H", "W", 3],
    )
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["class_names"]) == list(run.class_names)
    for batch in (images, images[:1, :1, :9]):
        outputs = session.run(["labels", "scores", "probabilities"], {"images": batch})
        assert_matches_run(outputs, run, batch)


def test_program_matches_the_run_and_replaces_an_earlier_export(run, images, tmp_path):
    run.export(path := tmp_path / "model.pt2")
    reject_half(run, images)
    run.export(path)
    extra_files = {"class_names": ""}
    module = torch.export.load(path, extra_files=extra_files).module()
    assert json.loads(extra_files["class_names"]) == list(run.class_names)
    assert sys.prefix.encode() not in path.read_bytes()
    assert_matches_run(module(torch.from_numpy(images)), run, images)


@pytest.mark.parametrize("name", SCORES)
def test_every_score_exports_behind_a_bottleneck(name, run, images, tmp_path):
    classifier, output_count = run.classifier, 5 if name == "unknown_class" else 4
    classifier.set_head(
        nn.Linear(128, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, output_count)
    )
    pooled = torch.cat([pooled for _, pooled in run.batches(list(images[:, ::-1]))])
    score, labels = build_score(name, 16, 4), torch.arange(len(images)) % 4
    score = (
        NameScore(torch.randn(4, 16), torch.randn(20, 16), normalize=True)
        if name == "names"
        else score
    )
    classifier.eval().fit_score(score.eval(), pooled, labels, run.class_names)
    reject_half(run, images)
    run.export(path := tmp_path / "model.onnx")
    images = images[:, :32, :32].copy()  # not resized: one grey level moves the steepest scores
    _, scores, _ = onnxruntime.InferenceSession(path).run(None, {"images": images})
    assert scores == pytest.approx([result.score for result in run.classify(images)], abs=2e-3)


def test_probe_with_texture_names_and_things_to_reject_exports(train_frozen, images, tmp_path):
    name_score = NameScore(
        torch.randn(4, 64), torch.randn(20, 64), torch.randn(2, 64), normalize=True
    )
    score = CombinedScore(64, 4, name_score=name_score, num_texture_features=128)
    run = train_frozen("run", "probe", score=score)
    assert run.classifier.unknown_score.name_score.rejects.shape == (2, 64)
    run.export(path := tmp_path / "model.onnx")
    outputs = onnxruntime.InferenceSession(path).run(None, {"images": images})
    assert_matches_run(outputs, run, images)


def test_format_1_transformer_exports(images, tmp_path):
    run = load_run(RELEASED_RUNS / "erm-frozen-vit")
    run.export(path := tmp_path / "model.onnx")
    assert_matches_run(
        onnxruntime.InferenceSession(path).run(None, {"images": images}), run, images
    )


@pytest.mark.parametrize("name", ["own.onnx", "own.pt2", "model.safetensors"])
def test_export_never_replaces_another_kind_of_file(name, run, tmp_path):
    (path := tmp_path / name).write_bytes(b"\x08\x0a\x12\x07pytorch")
    with pytest.raises((FileExistsError, ValueError), match=r"not replaced|'\.onnx', '\.pt2'"):
        run.export(path)
    assert path.read_bytes() == b"\x08\x0a\x12\x07pytorch"


def test_export_that_differs_from_the_run_leaves_no_file(run, tmp_path, monkeypatch):
    def resize_without_antialiasing(images, size):
        return nn.functional.interpolate(images.float(), (size, size))

    monkeypatch.setattr(serving, "resize_like_pillow", resize_without_antialiasing)
    with pytest.raises(ValueError, match="differ from the run's"):
        run.export(tmp_path / "model.pt2")
    assert list(tmp_path.iterdir()) == []


def test_untraceable_score_gives_a_value_error(run, tmp_path):
    class BranchingScore(Score):
        def forward(self, features):
            return features[:, 0] if features.sum() > 0 else features[:, 1]

    run.classifier.set_score(BranchingScore())
    with pytest.raises(ValueError, match="Cannot export the run"):
        run.export(tmp_path / "model.onnx")


def test_missing_extra_and_size_limit_are_named(ossdg, run, tmp_path, monkeypatch):
    command = "export", run.directory, "--out", tmp_path / "model.onnx"
    monkeypatch.setattr(export, "_MAX_ONNX_BYTES", 1000)
    assert "at most 2 GiB" in ossdg(*command, status=1)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert 'pip install ".[export]"' in ossdg(*command, status=1)
