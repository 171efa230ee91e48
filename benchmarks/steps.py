"""Whole training steps, through the training loop."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from kornia.color import rgb_to_grayscale
from kornia.filters import sobel
from torch import Tensor, nn

import ossdg_components as oc
from ossdg_components.data import ImageSet
from ossdg_components.methods.registry import find_method
from ossdg_components.training import make_settings
from ossdg_components.training.engine.backbone import build_backbone
from ossdg_components.training.engine.devices import start_fabric
from ossdg_components.training.engine.job import TrainingJob
from ossdg_components.training.engine.loop import Loop
from ossdg_components.training.engine.split import DataSplit, HashedImages

from . import written_out
from .timing import Bench, Row

_SITES = ("conv1", "maxpool", "layer1", "layer2", "layer3", "layer4")
_CLASS_COUNT = 4


class PlainDEBUG(nn.Module):
    """Three passes in NCHW, with written-out layers at six sites."""

    def __init__(self, backbone: str) -> None:
        super().__init__()
        net: Any = timm.create_model(backbone, num_classes=0)
        self.net, widths = net, net.feature_info
        self.layers = nn.ModuleList(written_out.GPSA(w["num_chs"]) for w in (widths[0], *widths))
        self.head = nn.Linear(net.num_features, 3 * _CLASS_COUNT)
        self.optimizer = torch.optim.SGD(self.parameters(), 1e-3, 0.9, nesterov=True, fused=True)

    def encode(self, z: Tensor, styled: bool) -> Tensor:
        for name, layer in zip(_SITES, self.layers, strict=True):
            z = self.net.act1(self.net.bn1(z)) if name == "maxpool" else z
            z = self.net.get_submodule(name)(z)
            z = layer(z) if styled else z
        return z

    def step(self, images: Tensor, labels: Tensor, masks: Tensor) -> None:
        images, spatial = images / 255, self.encode(images / 255, True)
        with torch.no_grad():
            target = self.encode(images * masks, True)
            edges = 1 - sobel(rgb_to_grayscale(images)).expand_as(images)
        logits, edge_logits = (
            self.head(each.mean((2, 3))).view(-1, 3, _CLASS_COUNT)
            for each in (spatial, self.encode(edges, False))
        )
        loss = F.cross_entropy(logits[:, 0], labels) + oc.feature_kd_loss(spatial, target)
        self.optimizer.zero_grad()
        (loss + oc.edge_ova_loss(logits[:, 1:], edge_logits[:, 1:], labels)).backward()
        self.optimizer.step()


def build_loop(device: str, method: str, backbone: str, size: int, **options: Any) -> Loop:
    """Build the training loop for ``create_batch``'s batches. It reads no files."""
    options = {"pretrained": False, "image_size": size, "steps": 10**6} | options
    if method == "debug":
        options["debug"] = {"sites": _SITES, "detector": "sobel"}
    settings = make_settings(method, "paper", backbone=backbone, accelerator=device, **options)
    fabric, spec = start_fabric(settings), find_method(method)
    job = TrainingJob(fabric, spec, settings, build_backbone(settings, fabric.device), _CLASS_COUNT)
    no_images = HashedImages(ImageSet(Path(), (), ()), torch.empty(0, dtype=torch.int64), ())
    job.method.needs_masks, needs_masks = False, job.method.needs_masks  # the batch has its own
    job.load_inputs(DataSplit((), no_images, no_images, (), (), None, ""))
    job.method.needs_masks = needs_masks
    return job.create_loop()


def create_batch(device: str, size: int, batch_size: int) -> dict[str, Tensor]:
    pixels = torch.randint(256, (batch_size, size, size, 3), dtype=torch.uint8, device=device)
    labels = torch.arange(batch_size, device=device) % _CLASS_COUNT
    return {"images": pixels.permute(0, 3, 1, 2), "labels": labels}


def _build_bare_passes(backbone: str, pixels: Tensor) -> Callable[[], None]:
    """Two passes with gradient and one without, as both methods make."""
    model = timm.create_model(backbone, num_classes=0)
    model.to(pixels.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = torch.randn(pixels.shape).to(pixels.device, memory_format=torch.channels_last)

    def run_passes() -> None:
        model.zero_grad()
        total = model(images).sum() + model(images).sum()
        with torch.no_grad():
            model(images)
        total.backward()

    return run_passes


def _run_with_and_without_layers(
    step: Callable[[], object], model: nn.Module | None = None
) -> None:
    """Two steps, with all of the model's style layers applied in one: the mean cost at p = 0.5."""
    layers = [m for m in model.modules() if hasattr(m, "p")] if model else []
    for p in (1.0, 0.0):
        for layer in layers:
            layer.p = p  # type: ignore[assignment]
        step()


def _profile_convolutions(step: Callable[[], object]) -> tuple[float, float]:
    """The time that one step spends in convolutions, and its whole time."""
    with torch.autograd.profiler.profile() as profile, torch.profiler.record_function("step"):
        step()
    times = {event.key: event.cpu_time_total / 1e6 for event in profile.key_averages()}
    return times["aten::convolution"] + times["aten::convolution_backward"], times["step"]


def _get_case(bench: Bench) -> tuple[str, int, int]:
    usual, unseen = ("resnet18", 224, 32), ("resnet34", 128, 24)
    return bench.select_case(tiny=("test_resnet", 32, 4), usual=usual, unseen=unseen)


def measure_debug_step(bench: Bench, compiled: bool = False) -> Iterator[Row]:
    backbone, size, count = _get_case(bench)
    case, batch = f"{backbone}, {size} px, batch {count}", create_batch(bench.device, size, count)
    batch["masks"] = batch["images"][:, :1] > 127
    loop = build_loop(
        bench.device, "debug", backbone, size, compile=compiled and bench.cases != "tiny"
    )
    plain = PlainDEBUG(backbone).to(bench.device)
    plain_batch = batch | {"images": batch["images"].contiguous()}
    candidates = {
        # Compiled layers cost the same whether or not they are applied.
        "ours": partial(
            _run_with_and_without_layers,
            partial(loop.run_step, batch),
            None if compiled else loop.method,
        ),
        "written out": partial(
            _run_with_and_without_layers, partial(plain.step, **plain_batch), plain
        ),
    }
    if not compiled:
        bare = _build_bare_passes(backbone, batch["images"])
        candidates["bare encoder passes"] = partial(_run_with_and_without_layers, bare)
    times = {name: time / 2 for name, time in bench.measure_median_times(candidates).items()}
    feature, ours = "A DEBUG step" + ", compiled" * compiled, times.pop("ours")
    yield from (Row(feature, name, case, time, ours) for name, time in times.items())
    if not compiled:
        if bench.device == "cpu":
            costs = _profile_convolutions(partial(loop.run_step, batch))
            yield Row(feature, "its convolutions alone", case, *costs)
        edges = oc.EdgeMap.for_model(loop.method).to(bench.device)
        alone = bench.measure_median_times(
            {"": partial(edges, loop.inputs.preprocessing.normalise(batch["images"]))}
        )
        yield Row("EdgeMap", "a DEBUG step", case, ours, alone[""])


def measure_kase_step(bench: Bench) -> Iterator[Row]:
    backbone, size, count = _get_case(bench)
    batch = create_batch(bench.device, size, count)
    batch |= {"labels": batch["labels"] - 1, "target_images": batch["images"].flip(0)}
    yield from bench.compare(
        "A KASE step",
        f"{backbone}, {size} px, batch {count}",
        partial(build_loop(bench.device, "kase", backbone, size).run_step, batch),
        bare_encoder_passes=_build_bare_passes(backbone, batch["images"]),
    )
