"""A user's method gets everything that the built-in methods get."""

import json
import pickle
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F
from lightning_fabric.loggers import CSVLogger
from torch import nn
from torch.testing import assert_close

from ossdg_components import Score
from ossdg_components.methods import DEBUG, DEBUGOptions, Method, SyntheticPool
from ossdg_components.training import Settings, evaluate, load_run, make_settings
from tests.support.runs import TINY_FLAGS, TINY_SETTINGS, Plain, assert_same_run


class Shrink(Method):
    """Penalises large features."""

    @dataclass(frozen=True)
    class Options:
        """Options.

        Args:
            weight: of the penalty.
        """

        weight: float = 0.1

    ablations: ClassVar = {"off": {"shrink": {"weight": 0.0}}}

    def forward(self, images, labels):
        pooled = self.classifier.encoder(images).pooled
        penalty = self.options.weight * pooled.square().mean()
        return {"ce": F.cross_entropy(self.classifier.head(pooled), labels), "shrink": penalty}


class Adversary(Plain):
    """Uses every hook: its noise is trained by a second optimiser, and fills a pool."""

    def __init__(self, classifier):
        super().__init__(classifier)
        self.noise = nn.Parameter(torch.zeros(3, 32, 32))
        self.pool = SyntheticPool()

    def build_optimizers(self):
        return {"noise": torch.optim.Adam([self.noise], 0.01)}

    def before_training(self, data):
        self.source_count = len(data.labels)

    def before_step(self, data):
        if data.step == 1:
            images, labels = next(data.iterate_source(data.sample_indices(2)))
            self.pool.add((images + torch.randn_like(images)).clamp(*data.pixel_range), labels)

    def forward(self, images, labels):
        return super().forward(*self.pool.mix(images + self.noise, labels, self.source_count))

    def forward_noise(self, images, labels):
        return {"gain": -super().forward(images + self.noise, labels)["ce"]}

    def after_training(self, data):
        with torch.no_grad():
            self.classifier.head.bias[0] = len(self.pool) + self.noise.abs().max()


class Scale(nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.factor = factor

    def forward(self, features):
        return features * self.factor


class NormScore(Score):
    def forward(self, features):
        return -features.norm(dim=1)


def test_options_reach_the_method_and_the_manifest(ossdg, digits, tmp_path):
    (config := tmp_path / "settings.yaml").write_text("shrink:\n  weight: 0\n")
    arguments = "train", f"{__name__}:Shrink", "--source", digits / "paper", *TINY_FLAGS
    ossdg(*arguments, "--out", tmp_path / "flag", "--shrink.weight", 3)
    ossdg(*arguments, "--out", tmp_path / "file", "--config", config)
    flag_run, file_run = load_run(tmp_path / "flag"), load_run(tmp_path / "file")
    assert (flag_run.method, flag_run.settings["shrink"]) == ("Shrink", {"weight": 3.0})
    assert flag_run.history["losses"][0]["shrink"] > file_run.history["losses"][0]["shrink"] == 0


def test_help_shows_the_options_and_the_presets_values(ossdg, capsys):
    with pytest.raises(SystemExit):
        ossdg("train", f"{__name__}:Shrink", "--preset=small", "--help")
    text = " ".join(capsys.readouterr().out.split())
    assert "of the penalty. (type: float, default: 0.1)" in text
    assert "default: 192)" in text
    assert "--debug." not in text


def test_method_file_in_the_working_directory_is_imported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "local_method.py").write_text(f"from {__name__} import Shrink")
    assert make_settings("local_method:Shrink:off").shrink.weight == 0
    with pytest.raises(ValueError, match="Cannot import the method 'local_method:Grow'"):
        make_settings("local_method:Grow")


def test_settings_take_any_options_by_name():
    settings = Settings(lr=0.5, shrink=Shrink.Options(2.0), debug=DEBUGOptions(p=0.1))
    assert (settings.shrink.weight, settings.debug.p, Settings().debug.p) == (2.0, 0.1, 0.5)
    assert pickle.loads(pickle.dumps(settings)) == settings
    assert replace(settings, lr=0.1).shrink == settings.shrink


def test_subclass_inherits_presets_under_its_own_name():
    class Extended(DEBUG):
        @dataclass(frozen=True)
        class Options(DEBUGOptions):
            extra: int = 1

    assert make_settings(Extended, extended={"extra": 2}).extended.kd_weight == 0.1


def test_resume_rejects_changed_options_and_arguments(train_tiny, tmp_path, interrupt_at_call):
    class Weighted(Plain):
        def __init__(self, classifier, weight):
            super().__init__(classifier)
            self.weight = weight

    for name, method in (("options", Shrink), ("arguments", partial(Weighted, weight=1))):
        with interrupt_at_call(Method, "after_step", 3):
            train_tiny(tmp_path / name, method)
    with pytest.raises(FileExistsError, match=r"shrink.weight was 0.1, now 2"):
        train_tiny(tmp_path / "options", Shrink, shrink={"weight": 2})
    with pytest.raises(FileExistsError, match="weight was 1, now 2"):
        train_tiny(tmp_path / "arguments", partial(Weighted, weight=2))


def test_hooks_run_and_their_state_resumes_exactly(train_tiny, tmp_path, interrupt_at_call):
    unbroken = train_tiny(tmp_path / "unbroken", Adversary)
    assert "noise/gain" in unbroken.history["losses"][0]
    assert 8.01 < unbroken.classifier.head.bias[0] < 8.07  # 8 pooled images; 6 Adam steps of 0.01
    with interrupt_at_call(Method, "after_step", 5):
        train_tiny(tmp_path / "resumed", Adversary)
    assert_same_run(train_tiny(tmp_path / "resumed", Adversary), unbroken)


def test_second_optimizer_trains_on_two_ranks(digits, tmp_path):
    command = [sys.executable, "-m", "ossdg_components", "train", f"{__name__}:Adversary"]
    files = "--source", digits / "paper", "--known", "0", "1", "--out", tmp_path / "run"
    subprocess.run([*command, *files, *TINY_FLAGS, "--devices=2"], check=True, timeout=600)
    assert 4.01 < load_run(tmp_path / "run").classifier.head.bias[0] < 4.07


def test_head_of_built_in_parts_loads_without_the_methods_code(train_tiny, tmp_path, digits):
    def build_method(classifier):
        layers = nn.Linear(128, 16, bias=False), nn.BatchNorm1d(16), nn.LeakyReLU(0.3), nn.Dropout()
        classifier.set_head(*layers, nn.Linear(16, classifier.num_classes + 1))
        return Plain(classifier)

    train_tiny(tmp_path, build_method, score="ridge", steps=60)
    run = load_run(tmp_path)
    assert run.classifier.head[2].negative_slope == 0.3
    assert run.classifier.unknown_score.weight.shape == (4, 16)
    assert evaluate(run, digits / "paper").closed_set_accuracy > 0.7


def test_custom_parts_load_only_when_the_caller_passes_them(train_tiny, tmp_path):
    def build_method(classifier):
        classifier.set_head(Scale(3.0), classifier.head)
        return Plain(classifier)

    backbone = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten())
    initial_weight = backbone[0].weight.clone()
    trained = train_tiny(tmp_path, build_method, backbone=backbone, score=NormScore())
    assert torch.equal(backbone[0].weight, initial_weight)
    with pytest.raises(ValueError, match=r"your class Scale.*parts=\[Scale\]"):
        load_run(tmp_path, parts=[backbone, NormScore])
    loaded, images = (
        load_run(tmp_path, parts=[backbone, Scale, NormScore]),
        torch.randn(2, 3, 32, 32),
    )
    assert (loaded.classifier.head[0].factor, loaded.classifier.score) == (3.0, "NormScore")
    assert_close(loaded.classifier(images), trained.classifier(images))


def test_several_sources_give_domain_labels(train_tiny, digits, tmp_path):
    domain_sets = []

    class DomainAware(Plain):
        needs_domains = True

        def forward(self, images, labels, domains):
            domain_sets.append(set(domains.tolist()))
            return super().forward(images, labels)

    train_tiny(tmp_path, DomainAware, [digits / name for name in ("paper", "faded", "outline")])
    assert domain_sets == [{0, 1, 2}] * TINY_SETTINGS["steps"]


def test_loggers_get_losses_and_validations(train_tiny, tmp_path):
    loggers = [CSVLogger(tmp_path / "own")]
    train_tiny(tmp_path / "run", Shrink, logger=("csv", "tensorboard"), loggers=loggers)
    (built_in,), (own,) = (list((tmp_path / name).rglob("metrics.csv")) for name in ("run", "own"))
    assert built_in.read_text() == own.read_text()
    assert {"loss/shrink", "validation/accuracy"} < set(own.read_text().split()[0].split(","))
    assert list(tmp_path.glob("run/logs/tensorboard/*/events*"))


@pytest.mark.parametrize("file", ["", "run.json", "settings.json"])
def test_saved_settings_can_be_passed_back(file, train_tiny, tmp_path):
    run = train_tiny(tmp_path, Shrink, shrink={"weight": 2}, weight_decay=1e-5)
    (tmp_path / "settings.json").write_text(json.dumps(run.settings))
    settings = make_settings(Shrink, "paper", config=tmp_path / file)
    assert (settings.shrink.weight, settings.weight_decay, settings.steps) == (2, 1e-5, 6)
    assert (settings.threshold, settings.lr_drops) == ("midrange", None)
