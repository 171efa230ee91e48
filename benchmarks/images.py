"""Decoding beside plain Pillow, and the feature cache beside one file for each image."""

from collections.abc import Iterator
from functools import partial
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from ossdg_components import load_image
from ossdg_components.images.feature_cache import FeatureCache

from .pictures import write_jpegs
from .timing import Bench, Row


def _decode_with_pillow(path: str, size: int) -> None:
    with Image.open(path) as image:
        np.array(image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR))


def measure_decoding(bench: Bench) -> Iterator[Row]:
    shapes = bench.select_case(
        tiny=[(40, 40)], usual=[(375, 500), (3024, 4032)], unseen=[(1080, 1920)]
    )
    for height, width in shapes:
        with TemporaryDirectory() as directory:
            (path,) = write_jpegs(Path(directory), 1, (height, width))
            yield from bench.compare(
                "`load_image`",
                f"a {width} x {height} JPEG to 224 px",
                partial(load_image, path, 224),
                Pillow=partial(_decode_with_pillow, path, 224),
            )


def measure_feature_cache(bench: Bench) -> Iterator[Row]:
    row_count, width = bench.select_case(tiny=(32, 8), usual=(2048, 768), unseen=(1024, 2048))
    features = np.random.default_rng(0).random((row_count, width), np.float32)
    digests = [str(index) for index in range(row_count)]
    with TemporaryDirectory() as directory:
        cache = FeatureCache("benchmark", directory)
        files = [Path(directory, f"{digest}.npy") for digest in digests]

        def write_cache() -> None:
            for batch in batched(range(row_count), 32, strict=False):
                cache.write([digests[index] for index in batch], features[list(batch)])

        def write_files() -> None:
            for file, vector in zip(files, features, strict=True):
                np.save(file, vector)

        case = f"{row_count:,} vectors of {width}"
        yield from bench.compare("Feature cache, write", case, write_cache, npy_files=write_files)
        yield from bench.compare(
            "Feature cache, read",
            case,
            partial(cache.read, digests),
            npy_files=lambda: [np.load(file) for file in files],
        )
