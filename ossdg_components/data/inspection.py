"""Checking every image before training, and splitting off validation images."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch

from .._progress import create_progress_bar
from ..images.decoding import measure_image
from ..images.feature_cache import FeatureCache
from ..images.sources import ImageReadError, hash_image
from ..images.value_range import ValueRange, ValueStatistics, choose_dataset_range
from .image_set import ImageSet

_MAX_THREADS = 8
_MAX_REPORTED = 20
_EIGHT_BIT_RECORD = (0.0, 0.0, -1.0)  # in place of (low, high, is_float)


@dataclass(frozen=True)
class ImageInspection:
    digests: list[str]
    """The content digest of each image."""
    value_range: ValueRange | None
    """One range for all images of more than 8 bits, or None if there are none."""


def map_checked[T, R](
    function: Callable[[T], R], items: Sequence[T], description: str, *, progress: bool = True
) -> list[R]:
    """Apply ``function`` in threads, and report the ValueErrors of all items in one."""
    errors: list[tuple[bool, str]] = []

    def apply(chunk: Sequence[T]) -> list[R]:
        results = []
        for item in chunk:
            try:
                results.append(function(item))
            except ValueError as error:  # only its text is kept: the traceback holds the pixels
                errors.append((isinstance(error, ImageReadError), str(error)))
        return results

    results: list[R] = []
    with (
        ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS)) as pool,
        create_progress_bar(description, len(items), enabled=progress) as bar,
    ):
        for chunk_results in pool.map(apply, batched(items, 8, strict=False), buffersize=32):
            results += chunk_results
            bar.update(len(chunk_results))
    if errors:
        error_type = ImageReadError if all(is_read for is_read, _ in errors) else ValueError
        raise error_type(_format_report(sorted(message for _, message in errors)))
    return results


def inspect_images(paths: Sequence[str], *, progress: bool = True) -> ImageInspection:
    """Hash each image, and decode those whose digest has no cached result.

    Raises:
        ImageReadError: some images are unreadable. The message names them.
    """
    cache = FeatureCache("inspection")

    def try_hash(path: str) -> str:
        try:
            return hash_image(path)
        except ImageReadError:
            return ""  # reported below, with the images that do not decode

    def measure(index: int) -> None:
        digests[index] = digests[index] or hash_image(paths[index])
        measured[index] = measure_image(paths[index]) or _EIGHT_BIT_RECORD

    digests = map_checked(try_hash, paths, "hashing images", progress=progress)
    cached = cache.read(digests)
    missing = [index for index, record in enumerate(cached) if record is None]
    measured: dict[int, Sequence[float]] = {}
    try:
        map_checked(measure, missing, "checking images", progress=progress)
    finally:
        new_records = np.array(list(measured.values()), np.float32).reshape(-1, 3)
        cache.write([digests[index] for index in measured], new_records)
    for index, record in zip(measured, new_records, strict=True):
        cached[index] = record
    statistics = [
        (path, ValueStatistics(float(record[0]), float(record[1]), bool(record[2])))
        for path, record in zip(paths, cached, strict=True)
        if record is not None and record[2] >= 0
    ]
    if not statistics:
        return ImageInspection(digests, None)
    value_range = choose_dataset_range(statistics, has_8_bit_images=len(statistics) < len(paths))
    return ImageInspection(digests, value_range)


def find_label_conflicts(images: ImageSet, digests: Sequence[str]) -> list[list[int]]:
    """Return the indices of each group of identical images that has more than one class."""
    groups = defaultdict(list)
    for index, digest in zip(range(len(images)), digests, strict=True):
        groups[digest].append(index)
    return [group for group in groups.values() if len({images.names[i] for i in group}) > 1]


def check_label_conflicts(images: ImageSet, digests: Sequence[str]) -> None:
    """Raise ValueError if identical images have different classes."""
    if conflicts := find_label_conflicts(images, digests):
        lines = [
            " = ".join(f"{path} ({name})" for name, path in list(examples.items())[:5])
            for examples in ({images.names[i]: images.paths[i] for i in g} for g in conflicts)
        ]
        raise ValueError(
            "Identical images are in different classes. Assign each to one class:\n"
            + _format_report(lines)
        )


def split_validation(
    digests: Sequence[str], labels: Sequence[int], fraction: float, seed: int
) -> tuple[list[int], list[int]]:
    """Return training and validation indices. Identical files stay on one side.

    Each class with two or more distinct images has at least one on each side.
    """
    by_label = defaultdict(set)
    for digest, label in zip(digests, labels, strict=True):
        by_label[label].add(digest)
    held_out: set[str] = set()
    for class_digests in by_label.values():
        shuffled = sorted(
            class_digests, key=lambda d: hashlib.sha256(f"{seed}{d}".encode()).digest()
        )
        count = min(max(round(fraction * len(shuffled)), 1), len(shuffled) - 1)
        held_out.update(shuffled[:count])
    return (
        [index for index, digest in enumerate(digests) if digest not in held_out],
        [index for index, digest in enumerate(digests) if digest in held_out],
    )


def _format_report(lines: list[str]) -> str:
    omitted = len(lines) - _MAX_REPORTED
    return "\n".join(lines[:_MAX_REPORTED] + [f"... and {omitted} more"] * (omitted > 0))
