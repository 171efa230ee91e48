import json
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from ossdg_components.training import load_run
from ossdg_components.training.runs import loading

RELEASED_RUN = Path(__file__).parents[2] / "released/0.1.0/runs/debug-frozen-ridge"


def edit_manifest(**changes):
    return lambda content: json.dumps(json.loads(content) | changes).encode()


def zero_second_half(content):
    return content[: len(content) // 2].ljust(len(content), b"\0")


@pytest.mark.parametrize("format_version", [1, 2])
@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("run.json", edit_manifest(format_version=9), "Upgrade"),
        ("run.json", edit_manifest(backbone="hf-hub:a/b"), "a timm model"),
        ("run.json", edit_manifest(threshold=80), "threshold must be finite and between"),
        ("run.json", edit_manifest(class_names=["a", "b"]), "class_names must have 4 names"),
        ("run.json", lambda content: content[:50], "JSONDecodeError"),
        ("model.safetensors", lambda content: content[:-9], "damaged|SafetensorError"),
        ("model.safetensors", zero_second_half, "damaged"),
        ("model.safetensors", lambda content: content[:-4096] + b"\xff" * 4096, "damaged"),
    ],
)
def test_damaged_or_newer_run_is_rejected(
    file, damage, message, format_version, finished, tmp_path
):
    original = RELEASED_RUN if format_version == 1 else finished.directory
    path = shutil.copytree(original, tmp_path / "run") / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        load_run(path.parent)


@pytest.mark.parametrize("name", ["torch.nn.Parameter", "os.system", "ossdg.load_image"])
def test_manifest_cannot_name_anything_but_a_module(name, finished, tmp_path):
    path = shutil.copytree(finished.directory, tmp_path / "run") / "run.json"
    manifest = json.loads(path.read_bytes())
    manifest["predictor"]["head"]["name"] = name
    path.write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="has no part"):
        load_run(path.parent)


def test_edited_threshold_takes_effect(finished, digits, tmp_path):
    path = shutil.copytree(finished.directory, tmp_path / "run") / "run.json"
    path.write_bytes(edit_manifest(threshold=0)(path.read_bytes()))
    assert {label for _, label, _ in load_run(path.parent).predict(digits / "paper")} == {None}


def test_loading_in_threads_leaves_the_process_state_unchanged(finished):
    filters, random_state = list(warnings.filters), torch.get_rng_state()
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(load_run, [finished.directory] * 12))
    assert warnings.filters == filters
    assert torch.equal(torch.get_rng_state(), random_state)


def test_loading_initialises_no_weights(train_frozen, monkeypatch):
    run = train_frozen("run")
    monkeypatch.setattr(loading, "_RANDOM_STATE_LOCK", None)  # only a real build enters it
    for directory in (run.directory, RELEASED_RUN):
        assert all(
            tensor.is_cpu for tensor in load_run(directory, device="cpu").classifier.buffers()
        )


def test_backbone_with_buffers_outside_its_state_dict_loads(train_tiny, tmp_path):
    run = train_tiny(tmp_path, "erm", backbone="resnetblur18", steps=1, validations=1)
    model = run.classifier.encoder.model
    assert "maxpool.1.filt" not in model.state_dict()
    assert_close(model.maxpool[1].filt[0, 0, 1], torch.tensor([2, 4, 2]) / 16)


def test_overwriting_the_weights_file_does_not_change_a_loaded_run(finished, tmp_path):
    path = shutil.copytree(finished.directory, tmp_path / "run") / "model.safetensors"
    run = load_run(path.parent, device="cpu")
    with path.open("rb+") as file:
        file.write(bytes(path.stat().st_size))
    assert_close(run.classifier.state_dict(), finished.classifier.state_dict(), atol=0, rtol=0)
