"""Training in other processes: two ranks, two nodes on loopback, and a kill."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import timm
import torch
from torch.testing import assert_close

from ossdg_components.data import DEMO_KNOWN, read_labelled
from ossdg_components.data.inspection import inspect_images, split_validation
from ossdg_components.training import load_run
from tests.support.runs import TINY_SETTINGS

ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def command(digits, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "settings.json"
    settings = {name: value for name, value in TINY_SETTINGS.items() if name != "preset"}
    config.write_text(
        json.dumps(settings | {"steps": 40, "validations": 10, "validation_share": 0.25})
    )
    files = ["--source", digits / "paper", "--masks", digits / "masks", "--config", config]
    return [
        "-m",
        "ossdg_components",
        "train",
        "debug",
        "--preset=quick",
        *files,
        "--known",
        *DEMO_KNOWN[:3],
    ]


@pytest.fixture
def start():
    processes = []

    def run(*arguments):
        line = [sys.executable, *map(str, arguments)]
        processes.append(subprocess.Popen(line, env=ENVIRONMENT, start_new_session=True))
        return processes[-1]

    yield run
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def test_two_ranks_killed_then_resumed_equal_two_nodes(command, start, digits, tmp_path):
    ranks = [*command, "--devices", 2, "--out", tmp_path / "ranks"]
    process = start(*ranks)
    while not (tmp_path / "ranks" / "checkpoint.pt").exists():
        assert process.poll() is None
        time.sleep(0.005)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert not (tmp_path / "ranks" / "run.json").exists()
    assert start(*ranks).wait(200) == 0

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]]
    torchrun = ["-m", "torch.distributed.run", "--nnodes", 2, *address, "--node-rank"]
    nodes = [start(*torchrun, n, *command, "--out", tmp_path / f"node{n}") for n in range(2)]
    assert [node.wait(200) for node in nodes] == [0, 0]
    assert not (tmp_path / "node1").exists()

    run, other = load_run(tmp_path / "ranks"), load_run(tmp_path / "node0")
    assert_close(run.classifier.state_dict(), other.classifier.state_dict())
    assert run.history["validations"] == other.history["validations"]

    # Nine validation images make uneven shards. One process must get the same accuracy.
    images = read_labelled(digits / "paper").only(run.class_names)
    labels = images.labels(run.class_names)
    _, held_out = split_validation(inspect_images(images.paths).digests, labels.tolist(), 0.25, 0)
    logits = torch.cat(
        [prediction.logits for prediction, _ in run.batches(images.subset(held_out).paths)]
    )
    assert len(held_out) == 9
    correct_count = (logits.argmax(1) == labels[held_out]).sum().item()
    loss = torch.nn.functional.cross_entropy(logits, labels[held_out]).item()
    expected = {"step": run.history["kept_step"], "accuracy": correct_count / 9, "loss": loss}
    assert pytest.approx(expected, abs=1e-5) in run.history["validations"]


def test_two_ranks_share_a_frozen_backbones_features(start, digits, tmp_path, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "TORCH_HOME", str(tmp_path))
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "vit.pth")
    model = ["--backbone=test_vit", "--pretrained", tmp_path / "vit.pth", "--image_size=32"]
    data = ["--source", digits / "paper", "--target", digits / "faded", "--known", 0, 1]
    options = ["--steps=8", "--devices=2", "--accelerator=cpu", "--out", tmp_path / "run"]
    assert start("-m", "ossdg_components", "train", "kase", *model, *data, *options).wait(200) == 0
    assert load_run(tmp_path / "run").history["losses"][-1]["consistency"] > 0
    assert list(tmp_path.glob("hub/ossdg_features/*"))
