"""Time and peak memory with ten times the images, each job in a new process."""

import resource
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from ossdg_components import MaskCache
from ossdg_components.data import read_labelled
from ossdg_components.training import evaluate, load_run, train

from .files import BrightnessMasker
from .pictures import write_jpegs
from .timing import Bench, Row


def _measure(job: str, directory: Path, device: str) -> tuple[float, float]:
    """A small network and a trivial masker, so that growth in the rest would show."""
    start, images = perf_counter(), read_labelled(directory / "images")
    if job == "training":
        options: dict[str, Any] = {
            "backbone": "small",
            "image_size": 64,
            "epochs": 1,
            "accelerator": device,
        }
        train("erm", images, directory / "run", preset="paper", validations=1, **options)
    elif job == "masks":
        MaskCache(BrightnessMasker(), directory / "masks").files(images.paths, images.names)
    elif job == "evaluate":
        evaluate(load_run(directory / "run", device=device), images)
    else:
        sum(1 for _ in load_run(directory / "run", device=device).predict(images.root))
    return perf_counter() - start, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure_scaling(bench: Bench) -> Iterator[Row]:
    usual, jobs = (
        bench.select_case(tiny=8, usual=1000, unseen=300),
        ("training", "masks", "predict", "evaluate"),
    )
    # Forked from a fresh server, so that no job inherits this process's memory.
    context = get_context("forkserver")
    context.set_forkserver_preload([__name__, "lightning_fabric", "torchvision"])
    with (
        TemporaryDirectory() as temporary_directory,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        directories = Path(temporary_directory, "few"), Path(temporary_directory, "many")
        for directory, count in zip(directories, (usual, 10 * usual), strict=True):
            write_jpegs(directory / "images", count, (128, 128))
        for job in jobs:
            few, many = (pool.submit(_measure, job, f, bench.device).result() for f in directories)
            case = f"{job}, {10 * usual:,} images"
            yield Row("Ten times the images: time", "ten times a tenth", case, 10 * few[0], many[0])
            yield Row("Ten times the images: peak memory", "a tenth", case, few[1], many[1], "B")
