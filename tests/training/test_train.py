import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

from ossdg_components.methods import DEBUG
from ossdg_components.training import evaluate, load_run
from ossdg_components.training.engine.directory import RunDirectory
from tests.support.runs import Plain, assert_same_run


def test_trained_run_is_accurate_and_completely_saved(finished, digits):
    assert sorted(p.name for p in finished.directory.iterdir()) == ["model.safetensors", "run.json"]
    saved = json.loads((finished.directory / "run.json").read_bytes())
    assert (saved["format_version"], saved["threshold"]) == (2, finished.classifier.threshold)
    assert saved["class_names"] == ["0", "1", "2", "3"]
    assert saved["preprocessing"].items() > {"size": 32, "resize": "stretch-bilinear"}.items()
    assert saved["settings"]["steps"] == 40
    assert evaluate(finished, digits / "paper").metrics.acc_known > 0.7


@pytest.mark.parametrize(
    ("target", "name", "number"),
    [
        (DEBUG, "after_step", 1),
        (DEBUG, "after_step", 5),
        (torch, "save", 2),
        (RunDirectory, "save_checkpoint", 3),
    ],
)
def test_interrupted_run_resumes_to_the_same_result(
    target, name, number, train_tiny, tmp_path, interrupt_at_call
):
    with interrupt_at_call(target, name, number):
        train_tiny(tmp_path / "stopped")
    with pytest.raises(ValueError, match="not a finished run"):
        load_run(tmp_path / "stopped")
    assert_same_run(train_tiny(tmp_path / "stopped"), train_tiny(tmp_path / "unbroken"))


def test_workers_do_not_change_the_result(train_tiny, tmp_path):
    assert_same_run(train_tiny(tmp_path / "a", workers=0), train_tiny(tmp_path / "b"))


def test_existing_output_is_never_overwritten(train_tiny, finished, tmp_path, interrupt_at_call):
    with pytest.raises(FileExistsError, match="holds a finished run"):
        train_tiny(finished.directory)
    (tmp_path / "thesis.txt").write_text("text")
    with pytest.raises(FileExistsError, match="is not a run"):
        train_tiny(tmp_path)
    with interrupt_at_call(DEBUG, "after_step", 3):
        train_tiny(tmp_path / "run")
    with pytest.raises(FileExistsError, match=r"lr was 0.02, now 0.5"):
        train_tiny(tmp_path / "run", lr=0.5)
    with RunDirectory(tmp_path / "busy").lock({}), pytest.raises(FileExistsError, match="Another"):
        train_tiny(tmp_path / "busy")


def test_nan_aborts_training_and_preserves_the_last_finite_checkpoint(train_tiny, tmp_path):
    class Explodes(Plain):
        def forward(self, images, labels):
            return super().forward(images / (self.progress < 0.4), labels)

    with pytest.raises(FloatingPointError, match="'ce' became NaN or infinite by step 4"):
        train_tiny(tmp_path, Explodes)
    state = RunDirectory(tmp_path).load_checkpoint()
    assert state["history"]["step"] == 2
    assert all(tensor.isfinite().all() for tensor in state["method"].values())


@pytest.mark.parametrize("keep", ["accuracy", "loss"])
def test_best_source_validation_selects_the_saved_weights(keep, train_tiny, tmp_path):
    class Forgets(Plain):
        def after_step(self):
            if self.progress > 0.7:
                torch.nn.init.zeros_(self.classifier.head.weight)

    run = train_tiny(tmp_path / "best", Forgets, steps=30, keep=keep)
    assert run.history["kept_step"] <= 20
    assert run.classifier.head.weight.any()
    assert run.method == "Forgets"
    assert not train_tiny(tmp_path / "last", Forgets, keep="last").classifier.head.weight.any()


def test_pretrained_statistics_are_mixed_only_into_the_saved_model(train_tiny, tmp_path):
    import timm

    start = timm.create_model("test_resnet")
    start(torch.randn(2, 3, 32, 32))
    torch.save(start.state_dict(), file := tmp_path / "weights.pth")
    options = {"backbone": "test_resnet", "pretrained": file, "keep": "last"}
    plain, mixed = (
        train_tiny(tmp_path / str(weight), "erm", pretrained_norm_share=weight, **options)
        for weight in (0.0, 0.25)
    )
    assert plain.history["losses"] == mixed.history["losses"]
    learned, saved = (run.classifier.encoder.model.bn1.running_var for run in (plain, mixed))
    assert_close(saved, 0.75 * learned + 0.25 * start.bn1.running_var)


def test_method_that_changes_the_backbones_weights_is_rejected(train_tiny, tmp_path):
    def build_method(classifier):
        classifier.encoder.model.extra = torch.nn.Linear(128, 9)
        return Plain(classifier)

    with pytest.raises(ValueError, match="must not add weights"):
        train_tiny(tmp_path, build_method)


def test_invalid_input_raises_before_any_file_is_written(train_tiny, digits, tmp_path):
    source, out = shutil.copytree(digits / "paper", tmp_path / "source"), tmp_path / "run"
    for options, message in (
        ({"known": ["0"]}, "at least 2 known classes"),
        ({"backbone": "resnet19"}, "resnet18"),
        ({"target": digits / "faded"}, "does not read target images"),
    ):
        with pytest.raises(ValueError, match=message):
            train_tiny(out, **options)
    (source / "1" / "cut.png").write_bytes(next((source / "0").iterdir()).read_bytes()[:200])
    with pytest.raises(ValueError, match=r"cut\.png"):
        train_tiny(out, source=source)
    assert not out.exists()
    with pytest.raises(ValueError, match="must have one mask"):
        train_tiny(out, masks=digits / "faded")


def test_timm_backbone_trains_in_mixed_precision_from_a_weights_file(train_tiny, tmp_path, digits):
    import timm

    plain = timm.create_model("test_vit")
    torch.save(plain.state_dict(), tmp_path / "weights.pth")
    options = {"pretrained": tmp_path / "weights.pth", "frozen_stages": 2, "masks": "none"}
    run = train_tiny(tmp_path / "run", backbone="test_vit", precision="bf16-mixed", **options)
    saved = load_file(run.directory / "model.safetensors")
    for block, unchanged in ((1, True), (2, False)):
        name = f"blocks.{block}.attn.qkv.weight"
        assert torch.equal(saved[f"encoder.model.{name}"], plain.state_dict()[name]) == unchanged
    (tmp_path / "weights.pth").unlink()
    assert len(list(load_run(run.directory).predict(digits / "faded" / "0"))) == 12


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_training_on_cuda(precision, train_tiny, digits, tmp_path):
    run = train_tiny(tmp_path, accelerator="cuda", precision=precision, steps=40)
    assert evaluate(run, digits / "paper").metrics.acc_known > 0.7


def test_train_restores_the_random_state_and_prints_no_progress_bar(train_tiny, tmp_path, capsys):
    random_state = torch.get_rng_state()
    train_tiny(tmp_path)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert capsys.readouterr() == ("", "")


def test_unguarded_script_with_workers_runs_once(digits, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "from ossdg_components.training import train\n"
        "print('started')\n"
        f"train('erm', {str(digits / 'paper')!r}, {str(tmp_path / 'run')!r}, preset='quick', "
        "backbone='small', image_size=32, steps=2, workers=2)"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert result.stdout == "started\n"


def test_min_epochs_raises_the_presets_steps(train_tiny, tmp_path):
    assert train_tiny(tmp_path, "erm", min_epochs=2).history["step"] == 2 * (44 // 8)


def test_resume_rejects_changed_masks(train_tiny, digits, tmp_path, interrupt_at_call):
    masks = shutil.copytree(digits / "masks", tmp_path / "masks")
    with interrupt_at_call(DEBUG, "after_step", 3):
        train_tiny(tmp_path / "run", masks=masks)
    first, *others = (masks / "0").iterdir()
    for other in others:
        shutil.copy(first, other)
    with pytest.raises(FileExistsError, match="mask files was"):
        train_tiny(tmp_path / "run", masks=masks)


@pytest.mark.parametrize(
    "damage", [lambda b: b[:5000], lambda b: b[:50000] + bytes(99) + b[50099:]]
)
def test_damaged_checkpoint_is_named(damage, train_tiny, tmp_path, interrupt_at_call):
    with interrupt_at_call(DEBUG, "after_step", 3):
        train_tiny(tmp_path)
    (tmp_path / "checkpoint.pt").write_bytes(damage((tmp_path / "checkpoint.pt").read_bytes()))
    with pytest.raises(ValueError, match=r"Cannot resume from .*checkpoint\.pt"):
        train_tiny(tmp_path)


def test_run_resumes_after_a_release_adds_a_setting(train_tiny, tmp_path, interrupt_at_call):
    with interrupt_at_call(DEBUG, "after_step", 3):
        train_tiny(tmp_path)
    started = json.loads((tmp_path / "started.json").read_bytes())
    del started["warmup"], started["debug"]["p"]
    (tmp_path / "started.json").write_text(json.dumps(started))
    assert train_tiny(tmp_path).history["step"] == 6


def test_one_value_range_from_the_source_serves_every_image(train_tiny, tmp_path):
    generator = np.random.default_rng(0)
    for name, level in (("cold", 30000), ("warm", 30400)):
        (tmp_path / "source" / name).mkdir(parents=True)
        for index in range(8):
            pixels = generator.integers(level, level + 100, (32, 32), dtype=np.uint16)
            Image.fromarray(pixels).save(tmp_path / "source" / name / f"{index}.png")
    train_tiny(tmp_path / "run", "erm", tmp_path / "source", known=None, steps=30)
    run = load_run(tmp_path / "run")
    assert run.preprocessing.value_range == pytest.approx((30000, 30500), abs=20)
    assert evaluate(run, tmp_path / "source").closed_set_accuracy == 1


@pytest.mark.parametrize("accelerator", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def test_deterministic_run_repeats_and_restores_torchs_mode(accelerator, train_tiny, tmp_path):
    modes = set()

    class Recording(Plain):
        def after_step(self):
            modes.add(torch.are_deterministic_algorithms_enabled())

    options = {"backbone": "test_resnet", "accelerator": accelerator, "deterministic": True}
    assert_same_run(*(train_tiny(tmp_path / name, Recording, **options) for name in "ab"))
    assert modes == {True}
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("step_count", [1, 60])
def test_midrange_threshold_is_one_half_unless_it_rejects_much_of_the_source(
    train_tiny, tmp_path, step_count
):
    run = train_tiny(tmp_path, "erm", steps=step_count, lr=0.05, validation_share=0.4)
    assert run.settings["threshold"] == "midrange"
    assert run.history["calibration"]["known_rejected"] <= 0.4 + 1e-6
    assert run.classifier.threshold > 0.5 if step_count == 1 else run.classifier.threshold == 0.5
