import bz2
import copy
import shutil
import struct

import numpy as np
import pytest
import scipy.io
import torch
from torch import nn
from torch.testing import assert_close

from examples import kase as example
from ossdg_components import BinaryUnknownNetwork, SmallConvNet
from ossdg_components.data import PROTOCOLS, find_images
from ossdg_components.methods import KASE, OpenSetClassifier
from ossdg_components.methods.random_views import RandomView
from ossdg_components.training import benchmark, format_table, make_settings
from tests.support.models import sample_images
from tests.support.runs import TINY_SETTINGS, assert_same_run
from tests.support.trees import write_classes

LABELS = torch.tensor([0, -1, 2, -1])
pytestmark = pytest.mark.filterwarnings("ignore:The run may have collapsed")


def build_method(name="kase", score="entropy", **options):
    return KASE(
        OpenSetClassifier(SmallConvNet(), 3, score=score),
        make_settings(name, "paper", kase=options).kase,
    )


@pytest.mark.parametrize("done", [0.0, 0.3, 1.0])
def test_example_loss_equals_method_loss(done):
    method, source, target = (
        build_method(ramp=[0.15, 0.55]),
        sample_images(size=32),
        sample_images(size=32),
    )
    student = method.classifier
    example_method = example.KASE(copy.deepcopy(nn.Sequential(student.encoder.model, student.head)))
    method.progress.fill_(done)
    views = []
    method.augment.register_forward_hook(lambda *call: views.append(call[2]))
    total = sum(method(source, LABELS, target).values())
    assert_close(total, example_method.loss(views[0], LABELS, views[1:], done))
    assert (views[1] != views[2]).flatten(1).any(1).all()


@pytest.mark.parametrize(
    ("name", "terms"),
    [
        ("source-only", "recognition binary"),
        ("self-ensemble", "recognition binary consistency balance"),
    ],
)
def test_baselines_have_the_expected_terms_and_no_unused_parameter(name, terms):
    module = build_method(name, "binary")
    losses = module(sample_images(size=32), LABELS, sample_images(size=32))
    assert list(losses) == terms.split()
    sum(losses.values()).backward()
    assert all(each.grad is not None for each in module.classifier.parameters())


def test_teacher_batch_norm_tracks_only_target_statistics():
    def compute_statistics(source_shift, target_shift):
        torch.manual_seed(0)
        module = build_method().train()
        module(sample_images(size=32) + source_shift, LABELS, sample_images(size=32) + target_shift)
        module.after_step()
        return module.predictor.encoder.model.stages[0][1].running_mean

    assert torch.equal(compute_statistics(0, 0), compute_statistics(5, 0))
    assert not torch.allclose(compute_statistics(0, 0), compute_statistics(0, 5))


def test_binary_network_passes_no_gradient_to_the_logits():
    network, logits = BinaryUnknownNetwork(3), torch.randn(4, 3, requires_grad=True)
    network(logits).sum().backward()
    assert logits.grad is None
    assert [tuple(w.shape) for w in network.parameters()][::2] == [(48, 3), (24, 48), (1, 24)]


def test_result_is_invariant_to_resuming_and_to_a_flat_target_directory(
    train_tiny, digits, tmp_path, interrupt_at_call
):
    flat = tmp_path / "flat"
    flat.mkdir()
    for number, path in enumerate(reversed(find_images(digits / "faded"))):
        shutil.copy(path, flat / f"{number}.png")
    unbroken = train_tiny(tmp_path / "a", "kase", target=digits / "faded", score="binary")
    with interrupt_at_call(KASE, "after_step", 3):
        train_tiny(tmp_path / "b", "kase", target=flat, score="binary")
    assert_same_run(train_tiny(tmp_path / "b", "kase", target=flat, score="binary"), unbroken)


def test_collapsed_run_emits_a_warning(train_tiny, digits, tmp_path):
    with pytest.warns(RuntimeWarning, match="100% of the target images unknown"):
        run = train_tiny(tmp_path, "kase", target=digits / "faded", lr=1e-9, threshold=0.5)
    assert "collapsed" in run.history["warnings"][0]


def test_train_raises_value_error_for_invalid_arguments(train_tiny, digits, tmp_path):
    for name, options, message in (
        ("kase", {"target": digits / "faded", "known": None}, "Add a directory of other things"),
        ("kase", {}, "Pass their directory as target"),
        ("debug", {"score": "binary"}, "does not train the head"),
        ("debug", {"kase": {"decay": 0.9}}, "no effect on the method debug"),
    ):
        with pytest.raises(ValueError, match=message):
            train_tiny(tmp_path, name, **options)


def write_torchvision_digits(root):
    labels, random = np.arange(30, dtype="uint8") % 10, np.random.default_rng(0)
    (raw := root / "MNIST" / "raw").mkdir(parents=True)
    for mnist, usps, svhn in (("train", "usps.bz2", "train"), ("t10k", "usps.t.bz2", "test")):
        pixels = random.integers(0, 255, (30, 28, 28), "uint8").tobytes()
        (raw / f"{mnist}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, 30, 28, 28) + pixels
        )
        (raw / f"{mnist}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, 30) + labels.tobytes()
        )
        rows = [
            f"{y + 1} " + " ".join(f"1:{v}" for v in random.uniform(-1, 1, 256)) for y in labels
        ]
        (root / usps).write_bytes(bz2.compress("\n".join(rows).encode()))
        colour = random.integers(0, 255, (32, 32, 3, 30), "uint8")
        scipy.io.savemat(
            root / f"{svhn}_32x32.mat", {"X": colour, "y": np.where(labels, labels, 10)[:, None]}
        )


def test_digits_protocol_reads_torchvision_files(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"torchvision.datasets.USPS\(.*download=True"):
        PROTOCOLS["digits"].read(tmp_path, "usps")
    write_torchvision_digits(tmp_path)
    monkeypatch.setattr("torchvision.datasets.SVHN._check_integrity", lambda self: True)
    rows = benchmark("digits", tmp_path, "kase", out=tmp_path / "runs", **TINY_SETTINGS)
    assert [(row["source"], row["target"]) for row in rows] == list(PROTOCOLS["digits"].pairs)
    assert "svhn to mnist" in format_table(rows)
    svhn = PROTOCOLS["digits"].read(tmp_path, "svhn")
    assert PROTOCOLS["digits"].as_source(svhn).class_names == tuple("0123456")
    assert PROTOCOLS["digits"].as_target(svhn).class_names == tuple("0123789")


def test_syn2real_counts_every_other_directory_as_unknown(tmp_path):
    protocol = PROTOCOLS["syn2real-o"]
    for domain, other in (("train", "unknown"), ("validation", "other")):
        write_classes(tmp_path / domain, [*protocol.known, other], 2)
        (tmp_path / domain / "image_list.txt").write_text("ignored")
    (row,) = benchmark(
        "syn2real-o", tmp_path, "source-only", out=tmp_path / "runs", **TINY_SETTINGS
    )
    assert row["acc_unknown"] is not None


def test_office31_has_six_pairs_and_disjoint_unknowns():
    protocol = PROTOCOLS["office31"].for_adaptation()
    others = protocol.source_unknown + protocol.unknown
    assert (len(protocol.pairs), len(protocol.source_unknown)) == (6, 10)
    assert list(others) == sorted(set(others) - set(protocol.known))


def test_random_views_transform_each_image_within_the_limits():
    ramp = (torch.arange(16.0) - 7.5).expand(200, 1, 16, 16)  # each pixel holds its column
    assert_close(RandomView()(ramp), ramp)

    def measure_slopes_and_offsets(**options):
        left, right = RandomView(**options)(ramp)[:, 0, 8, 7:9].T
        return right - left, (left + right) / 2

    assert set(measure_slopes_and_offsets(mirror=True)[0].round().tolist()) == {-1, 1}
    for values, limits in (
        (1 / measure_slopes_and_offsets(zoom=(1.0, 2.0))[0], (1, 2)),
        (measure_slopes_and_offsets(shift=0.25)[1], (-4, 4)),
        (measure_slopes_and_offsets(rotation=60)[0], (0.5, 1)),
    ):
        assert [float(each) for each in values.aminmax()] == pytest.approx(limits, rel=0.06)
