"""Running an encoder over images, and caching a frozen encoder's features."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._progress import create_progress_bar
from ...backbones.encoder import TimmEncoder, add_texture_features
from ...data.loading import get_worker_count, iterate_on_host, load_batches, move_to_device
from ...data.preprocessing import Preprocessing, stack_images
from ...images.decoding import ImageReadError, ImageSource, hash_image
from ...images.feature_cache import FeatureCache
from ...methods import FeatureView
from ..config.settings import Precision
from .devices import resolve_precision
from .precision import compute_pooled_features, create_autocast

type ErrorHandler = Callable[[ImageSource, ImageReadError], object]

_CACHE_CHUNK_SIZE = 4096
_PIXELS_PER_BATCH = 32 * 224 * 224
_PIXELS_PER_CUDA_BATCH = 128 * 224 * 224
_PIXELS_PER_CPU_THREAD = 4 * 224 * 224  # larger feature maps no longer fit in the CPU's cache


@dataclass(frozen=True)
class ImageEncoder:
    """Turns images into float32 pooled features."""

    encoder: TimmEncoder
    preprocessing: Preprocessing
    precision: Precision
    workers: int | None = None
    fingerprint: str | None = None
    """Identifies a frozen encoder. If it is set, features go through the feature cache."""

    @property
    def device(self) -> torch.device:
        return next(self.encoder.parameters(), torch.empty(0)).device

    def encode(
        self,
        sources: Sequence[ImageSource],
        digests: Sequence[str] | None = None,
        view: FeatureView | None = None,
    ) -> Tensor:
        """Return the features of all ``sources``, or of their ``view``, on the CPU."""
        features, start = torch.empty(0, self.encoder.num_features), 0
        for _, (batch,) in iterate_on_host(
            (indices, [batch])
            for indices, batch in self.iterate_features(sources, view=view, digests=digests)
        ):
            if not start:
                features = torch.empty(len(sources), batch.shape[1])
            features[start : start + len(batch)] = batch
            start += len(batch)
        return features

    def open_cache(self, view: FeatureView | None = None) -> FeatureCache:
        precision = resolve_precision(self.precision, self.device.type)
        texture_count = add_texture_features(self.encoder).num_texture_features
        variant = view.fingerprint if view else texture_count or None
        return FeatureCache(repr((self.fingerprint, self.preprocessing, precision, variant)))

    def iterate_features(
        self,
        sources: Sequence[ImageSource],
        description: str | None = "features",
        view: FeatureView | None = None,
        on_error: ErrorHandler | None = None,
        digests: Sequence[str] | None = None,
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Yield indices into ``sources``, in order, and their features on the encoder's device.

        ``description`` labels the progress bar. With None, there is no bar.
        """
        is_shown = description is not None
        with create_progress_bar(description or "", len(sources), enabled=is_shown) as progress_bar:
            advance = progress_bar.update
            if self.fingerprint is None:
                yield from self._compute_features(sources, view, on_error, advance)
                return
            # Texture features are always cached, so that runs with and without them share rows.
            cache, width = self.open_cache(view), None if view else self.encoder.num_features
            extended = self if view else replace(self, encoder=add_texture_features(self.encoder))
            for start in range(0, len(sources), _CACHE_CHUNK_SIZE):
                chunk = slice(start, start + _CACHE_CHUNK_SIZE)
                keys = digests[chunk] if digests else [_hash_if_readable(s) for s in sources[chunk]]
                rows: list[Any] = cache.read(keys)
                missing = [index for index, row in enumerate(rows) if row is None]
                advance(len(rows) - len(missing))
                missing_sources = [sources[start + index] for index in missing]
                batches = extended._compute_features(missing_sources, view, on_error, advance)
                for positions, (batch,) in iterate_on_host((key, [x]) for key, x in batches):
                    features = batch.numpy()
                    cache.write([keys[missing[position]] for position in positions], features)
                    for position, row in zip(positions, features, strict=True):
                        rows[missing[position]] = row
                if indices := [index for index, row in enumerate(rows) if row is not None]:
                    stacked = torch.from_numpy(np.stack([rows[index][:width] for index in indices]))
                    yield [start + i for i in indices], move_to_device(stacked, self.device)

    def _compute_features(
        self,
        sources: Sequence[ImageSource],
        view: FeatureView | None,
        on_error: ErrorHandler | None,
        advance: Callable[[int], object],
    ) -> Iterator[tuple[list[int], Tensor]]:
        @torch.no_grad()
        def encode_pass(pixels: Tensor) -> Tensor:
            images = self.preprocessing.normalise(pixels)
            if view is None:
                pooled = compute_pooled_features(self.encoder, images, self.precision)
            else:
                with create_autocast(self.precision, images.device):
                    pooled = view(self.encoder, images)
            return pooled.to(torch.float32, copy=True)  # a view would keep every token alive

        pass_size = self._count_images(self._get_pixels_per_pass())
        for indices, pixels in self.iterate_pixels(sources, on_error):
            yield indices, torch.cat([encode_pass(part) for part in pixels.split(pass_size)])
            advance(len(indices))

    def iterate_pixels(
        self, sources: Sequence[ImageSource], on_error: ErrorHandler | None = None
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Yield indices and uint8 batches. An unreadable image goes to ``on_error``, or raises."""

        def load(index: int) -> tuple[int, Tensor | ImageReadError]:
            try:
                return index, self.preprocessing.load_one(sources[index])
            except ImageReadError as error:
                return index, ImageReadError(str(error))  # a traceback would hold the pixels

        device = self.device
        batch_size = self._count_images(max(self._get_pixels_per_pass(), _PIXELS_PER_BATCH))
        batches = batched(range(len(sources)), batch_size, strict=False)
        worker_count = get_worker_count(self.workers) if len(sources) > 1 else 0
        for batch in load_batches(load, batches, worker_count, device):
            images = {index: result for index, result in batch if isinstance(result, Tensor)}
            for index, result in batch:
                if isinstance(result, ImageReadError):
                    if on_error is None:
                        raise result
                    on_error(sources[index], result)
            if images:
                yield list(images), move_to_device(stack_images(list(images.values())), device)

    def _get_pixels_per_pass(self) -> int:
        if self.device.type == "cpu":
            return _PIXELS_PER_CPU_THREAD * min(max(torch.get_num_threads(), 2), 32)
        return _PIXELS_PER_CUDA_BATCH if self.device.type == "cuda" else _PIXELS_PER_BATCH

    def _count_images(self, pixel_count: int) -> int:
        return min(max(pixel_count // self.preprocessing.size**2, 1), 256)


def _hash_if_readable(source: ImageSource) -> str:
    try:
        return hash_image(source)
    except ImageReadError, OSError:
        return ""  # a cache miss, so that decoding reports the error
