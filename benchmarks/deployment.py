"""Prediction and loading beside a plain float32 timm loop, and fitting on cached features."""

import os
import resource
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import batched
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from unittest.mock import patch

import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from ossdg_components.backbones.encoder import add_texture_features
from ossdg_components.data import read_labelled
from ossdg_components.data.inspection import inspect_images
from ossdg_components.text.encoder import TextEncoder, split_class_name
from ossdg_components.training import Run, evaluate, load_run, make_settings, train
from ossdg_components.training.engine.backbone import build_backbone
from ossdg_components.training.engine.encoding import ImageEncoder
from ossdg_components.training.engine.weights import create_pretrained_model

from .pictures import write_jpegs
from .timing import Bench, Row

_BASELINE = "a plain timm loop"
_FIT_SECONDS_LIMIT, _FIT_BYTES_LIMIT = 60, 2e9


@contextmanager
def _create_workspace() -> Iterator[Path]:
    """Yield a temporary directory that also holds the feature cache."""
    with TemporaryDirectory() as directory, patch.dict(os.environ, TORCH_HOME=directory):
        yield Path(directory)


def _get_settings(bench: Bench, directory: Path) -> dict[str, Any]:
    """Return the default model's settings or, for the tiny cases, those of a local test model."""
    if bench.cases != "tiny":
        return {"accelerator": bench.device}
    save_file(timm.create_model("test_vit").state_dict(), file := directory / "vit.safetensors")
    model = {"backbone": "test_vit", "pretrained": str(file), "image_size": 160}
    return model | {"accelerator": bench.device}


def _train_probe(directory: Path, settings: dict[str, Any]) -> Run:
    write_jpegs(directory / "source", 8, (64, 64))
    run = train("probe", directory / "source", directory / "run", **settings)
    assert run is not None
    return run


def _create_timm_model(run: Run, device: str) -> tuple[nn.Module, Callable[[Image.Image], Any]]:
    file = run.settings["pretrained"]
    if isinstance(file, str):
        model = timm.create_model(run.backbone, True, None, {"file": file}, num_classes=0)
    else:  # timm.create_model(pretrained=True), from the repository that training downloaded
        model = create_pretrained_model(run.backbone, {"num_classes": 0})
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model.eval().to(device), transform


@torch.no_grad()
def _run_timm_loop(
    model: nn.Module, transform: Callable[[Image.Image], Any], device: str, paths: Sequence[str]
) -> None:
    for batch in batched(paths, 32, strict=False):
        images = torch.stack([transform(Image.open(path).convert("RGB")) for path in batch])
        model(images.to(device)).cpu()


def _encode_for_training(run: Run, paths: Sequence[str]) -> None:
    """Check, hash, encode and cache the images, as a first training does."""
    module: Any = run.classifier.encoder
    with _create_workspace():
        encoder = ImageEncoder(module, run.preprocessing, run.precision, fingerprint="benchmark")
        encoder.encode(paths, inspect_images(paths).digests)


def measure_prediction(bench: Bench) -> Iterator[Row]:
    shape = bench.select_case(tiny=(40, 40), usual=(375, 500), unseen=(480, 640))
    large_shape = bench.select_case(tiny=(60, 80), usual=(3024, 4032), unseen=(4000, 3000))
    image_count = 4 if bench.cases == "tiny" else 1024 if bench.device == "cuda" else 32
    with _create_workspace() as directory:
        run = _train_probe(directory, _get_settings(bench, directory))
        run_baseline = partial(_run_timm_loop, *_create_timm_model(run, bench.device), bench.device)
        paths = write_jpegs(directory / "images", image_count, shape)
        large_paths = write_jpegs(directory / "large", min(image_count // 4, 32), large_shape)

        def compare(paths: Sequence[str], candidates: dict[str, Callable[[], object]]) -> list[Row]:
            with Image.open(paths[0]) as image:
                case = f"{run.backbone}, {len(paths)} of {image.width} x {image.height}"
            times = bench.measure_median_times(
                {_BASELINE: partial(run_baseline, paths), **candidates}
            )
            return [
                Row(name, _BASELINE, case, times[_BASELINE], times[name]) for name in candidates
            ]

        yield from compare(
            paths,
            {
                "`predict`": lambda: list(run.predict(directory / "images")),
                "`evaluate`": partial(evaluate, run, directory / "images"),
                "Encoding in a first training": partial(_encode_for_training, run, paths),
            },
        )
        yield from compare(paths[:1], {"`classify`, one image": partial(run.classify, paths[0])})
        yield from compare(
            large_paths, {"`predict`, 12 megapixels": lambda: list(run.predict(*large_paths))}
        )


def measure_loading(bench: Bench) -> Iterator[Row]:
    with _create_workspace() as directory:
        run = _train_probe(directory, _get_settings(bench, directory))
        paths = write_jpegs(directory / "images", 1, (375, 500))
        # With the weights downloaded, the baseline must not wait for the network.
        with patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
            yield from bench.compare(
                "`load_run` to the first prediction",
                run.backbone,
                lambda: load_run(run.directory, device=bench.device).classify(paths),
                timm=lambda: _run_timm_loop(
                    *_create_timm_model(run, bench.device), bench.device, paths
                ),
            )


def _write_cached_images(
    source: Path, class_count: int, class_size: int, settings: dict[str, Any]
) -> None:
    """Write distinct tiny images, and cache clustered random features in place of theirs."""
    for label in range(class_count):
        (directory := source / f"class{label:04}").mkdir(parents=True)
        for index in range(class_size):
            pixels = (label * class_size + index).to_bytes(3)
            Image.frombytes("RGB", (1, 1), pixels).save(directory / f"{index}.png")
    resolved, images = make_settings("probe", **settings), read_labelled(source)
    backbone = build_backbone(resolved, torch.device(settings["accelerator"]))
    encoder = ImageEncoder(
        add_texture_features(backbone.encoder),
        backbone.preprocessing,
        resolved.precision,
        None,
        backbone.fingerprint,
    )
    features = torch.randn(class_count, encoder.encoder.num_features)[
        images.labels(images.class_names)
    ]
    features += torch.randn_like(features)
    encoder.open_cache().write(inspect_images(images.paths).digests, features.numpy())
    if backbone.name in TextEncoder.backbones:  # as in a second training, the names are cached too
        with patch.object(TextEncoder, "_encode", lambda _, texts: torch.randn(len(texts), 768)):
            TextEncoder(backbone.name).embed(list(map(split_class_name, images.class_names)))


def _fit_probe(directory: Path, settings: dict[str, Any]) -> tuple[float, float]:
    """Return the seconds that ``train`` takes, and the process's peak memory in bytes."""
    os.environ["TORCH_HOME"], start = str(directory), perf_counter()
    train("probe", directory / "source", directory / "run", **settings)
    return perf_counter() - start, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure_fitting(bench: Bench) -> Iterator[Row]:
    class_count, class_size = bench.select_case(tiny=(3, 4), usual=(1000, 100), unseen=(200, 500))
    # Forked from a fresh server, so that the job does not inherit this process's peak memory.
    context = get_context("forkserver")
    with _create_workspace() as directory, ProcessPoolExecutor(1, context) as pool:
        settings = _get_settings(bench, directory)
        _write_cached_images(directory / "source", class_count, class_size, settings)
        seconds, peak_bytes = pool.submit(_fit_probe, directory, settings).result()
    case = (
        f"{class_count * class_size:,} images of {class_count:,} classes, with their names cached"
    )
    yield Row("`probe` on cached images: time", "one minute", case, _FIT_SECONDS_LIMIT, seconds)
    yield Row(
        "`probe` on cached images: peak memory", "2 GB", case, _FIT_BYTES_LIMIT, peak_bytes, "B"
    )
