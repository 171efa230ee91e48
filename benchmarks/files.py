"""The mask cache, from files, beside the bare masker on decoded tensors."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

import ossdg_components as oc

from .pictures import write_jpegs
from .timing import Bench, Row


class BrightnessMasker:
    """Thresholds the brightness, so that only the cache's overhead is measured."""

    fingerprint = "brightness"

    def __call__(self, images: Tensor, class_names: Sequence[str]) -> Tensor:
        return images.mean(1, keepdim=True) > 0.5


def measure_masks(bench: Bench) -> Iterator[Row]:
    masker: oc.Masker = BrightnessMasker() if bench.cases == "tiny" else oc.ClipMasker()
    shape = bench.select_case(tiny=(40, 40), usual=(375, 500), unseen=(480, 640))
    with TemporaryDirectory() as directory:
        paths, names, cache_numbers = (
            write_jpegs(Path(directory), 8, shape),
            ["dog"] * 8,
            count(),
        )
        images = torch.stack([oc.load_image(path, 224) for path in paths]).to(bench.device) / 255

        def create_masks(cache: object) -> None:
            oc.MaskCache(masker, Path(directory, str(cache))).files(
                paths, names, device=bench.device
            )

        times = bench.measure_median_times(
            {
                "": partial(masker, images, names),
                "Masks": lambda: create_masks(next(cache_numbers)),
                "Masks, a second run": lambda: create_masks("reused"),
            }
        )
    case, baseline_time = f"{shape[1]} x {shape[0]} JPEGs", times.pop("")
    yield from (
        Row(name, "the bare model", case, baseline_time, time) for name, time in times.items()
    )
