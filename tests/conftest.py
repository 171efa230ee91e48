from contextlib import contextmanager

import pytest
import timm
import torch

from ossdg_components.cli import main
from ossdg_components.data import DEMO_KNOWN, write_demo_data
from ossdg_components.training import train
from tests.support.runs import TINY_SETTINGS


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """The demo data, reduced to 12 images in each class."""
    root = write_demo_data(tmp_path_factory.mktemp("digits"))
    for directory in root.glob("*/*"):
        for file in sorted(directory.iterdir())[12:]:
            file.unlink()
    return root


@pytest.fixture(scope="session")
def train_tiny(digits):
    """Train SmallConvNet for a few steps."""

    def run_training(out, method="debug", source=digits / "paper", **settings):
        defaults = {**TINY_SETTINGS, "known": DEMO_KNOWN, "masks": digits / "masks"}
        return train(method, source, out, **defaults | settings)

    return run_training


@pytest.fixture
def train_frozen(digits, tmp_path, monkeypatch):
    """Train with the default preset, on a tiny frozen ViT whose weights are in vit.pth."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "vit.pth")
    defaults = {"backbone": "test_vit", "pretrained": tmp_path / "vit.pth", "image_size": 32}
    defaults |= {"steps": 12, "known": DEMO_KNOWN, "accelerator": "cpu", "precision": "32-true"}

    def run_training(name, method="erm", source=digits / "paper", **settings):
        return train(method, source, tmp_path / name, **defaults | settings)

    return run_training


@pytest.fixture(scope="session")
def finished(train_tiny, tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("finished"), steps=40)


@pytest.fixture
def interrupt_at_call(monkeypatch):
    """A context that expects KeyboardInterrupt, raised after the n-th call of a function."""

    @contextmanager
    def interrupt(owner, name, call_number):
        original, results = getattr(owner, name), []

        def count_call(*arguments, **options):
            results.append(original(*arguments, **options))
            if len(results) == call_number:
                raise KeyboardInterrupt
            return results[-1]

        with monkeypatch.context() as patch:
            patch.setattr(owner, name, count_call)
            with pytest.raises(KeyboardInterrupt):
                yield

    return interrupt


@pytest.fixture
def ossdg(capsys):
    """Run the command, check its exit status, and return stdout, or stderr after a failure."""

    def run_command(*arguments, status=0):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == status
        return capsys.readouterr()[status != 0]

    return run_command
