"""Time a whole training step, training from files and prediction, at the default precision."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ossdg_components.training import make_settings, train

from ..pictures import write_jpegs
from ..steps import PlainDEBUG, build_loop, create_batch
from .layers import Call, measure_burst_times

_AUGMENTATION: dict[str, Any] = {"crop": 0.6, "colour": 0.5}


@dataclass(frozen=True)
class Comparison:
    """Seconds for the same work."""

    feature: str
    baseline: str
    goal: float
    baseline_time: float
    time: float


class _TimestampLogger:
    """Records when each step's losses reach the host, which is after the device computed them."""

    def __init__(self) -> None:
        self.timestamps: dict[int, float] = {}

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        self.timestamps.setdefault(step, perf_counter())

    def finalize(self, status: str) -> None:
        pass


class _TransformedFiles(Dataset[Tensor]):
    def __init__(self, paths: list[str], size: int) -> None:
        self.paths, self.transform = paths, timm.data.create_transform(size)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        image: Tensor = self.transform(Image.open(self.paths[index]).convert("RGB"))
        return image


def measure_pipelines(device: str, is_rehearsal: bool, directory: Path) -> Iterator[Comparison]:
    """Write JPEGs into ``directory``, and yield each comparison."""
    image_count, shape = (16, (40, 40)) if is_rehearsal else (2048, (375, 500))
    paths = write_jpegs(directory / "images", image_count, shape)
    yield _measure_debug_step(device, is_rehearsal)
    yield _measure_training(device, is_rehearsal, directory)
    yield _measure_prediction(device, is_rehearsal, directory, paths)


def _get_training_case(is_rehearsal: bool) -> tuple[str, int, int]:
    return ("test_resnet", 32, 4) if is_rehearsal else ("resnet18", 224, 32)


def _measure_debug_step(device: str, is_rehearsal: bool) -> Comparison:
    backbone, size, batch_size = _get_training_case(is_rehearsal)
    batch = create_batch(device, size, batch_size)
    batch["masks"] = batch["images"][:, :1] > 127
    written_out = PlainDEBUG(backbone).to(device)
    for layer in written_out.layers:
        vars(layer)["p"] = 0.5
    loop = build_loop(device, "debug", backbone, size, precision="auto")
    calls: dict[str, Call] = {
        "baseline": partial(written_out.step, **batch | {"images": batch["images"].contiguous()}),
        "default": partial(loop.run_step, batch),
    }
    times = measure_burst_times(calls, device, *((1, 1) if is_rehearsal else (20, 5)))
    feature = f"A DEBUG step, `{backbone}`, {size} px, batch {batch_size}"
    return Comparison(feature, "written out, in float32", 2, *times.values())


def _measure_training(device: str, is_rehearsal: bool, directory: Path) -> Comparison:
    """ERM has the shortest step, so it is the hardest method to keep supplied with images."""
    backbone, size, batch_size = _get_training_case(is_rehearsal)
    step_count, logger = 20 if is_rehearsal else 610, _TimestampLogger()
    train(
        "erm",
        directory / "images",
        directory / "training-run",
        preset="quick",
        loggers=[logger],
        backbone=backbone,
        pretrained=False,
        image_size=size,
        batch_size=batch_size,
        steps=step_count,
        validations=1,
        accelerator=device,
        **_AUGMENTATION,
    )
    step_time = (logger.timestamps[step_count] - logger.timestamps[10]) / (step_count - 10)
    loop = build_loop(device, "erm", backbone, size, precision="auto")
    calls = {"default": partial(loop.run_step, create_batch(device, size, batch_size))}
    times = measure_burst_times(calls, device, *((1, 1) if is_rehearsal else (50, 5)))
    feature = "`ossdg train erm` from JPEGs, with augmentation"
    return Comparison(feature, "its own step on ready tensors", 0.8, times["default"], step_time)


def _measure_prediction(
    device: str, is_rehearsal: bool, directory: Path, paths: list[str]
) -> Comparison:
    backbone, size = ("test_vit", 32) if is_rehearsal else (make_settings("probe").backbone, 224)
    settings: dict[str, Any] = {"pretrained": False, "steps": 1, "lr": 1e-6, "accelerator": device}
    images, out = directory / "images", directory / "prediction-run"
    run = train("erm", images, out, preset="quick", backbone=backbone, image_size=size, **settings)
    assert run is not None
    model = timm.create_model(backbone, num_classes=0, img_size=size).eval().to(device)
    loader = DataLoader(
        _TransformedFiles(paths, size),
        batch_size=64,
        num_workers=0 if is_rehearsal else 8,
        pin_memory=not is_rehearsal,
        persistent_workers=not is_rehearsal,
    )

    @torch.no_grad()
    def run_plain_loop() -> None:
        for batch in loader:
            model(batch.to(device, non_blocking=True))

    calls = {"baseline": run_plain_loop, "default": lambda: list(run.predict(images))}
    times = measure_burst_times(calls, device, 1, 1 if is_rehearsal else 3)
    baseline = "a plain float32 timm loop with 8 workers"
    return Comparison("`predict` with the default model", baseline, 4, *times.values())
