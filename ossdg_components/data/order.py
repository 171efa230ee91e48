"""Which images make up each training step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._checks import UNKNOWN

type _Indices = NDArray[np.int64]


def derive_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


@contextmanager
def seeded(*numbers: int) -> Iterator[None]:
    """Use a CPU random state that depends on ``numbers`` alone, and then restore the caller's."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(*numbers))
        yield


class _ShuffledStream:
    """An endless sequence of shuffled passes over ``indices``, with random access."""

    def __init__(self, indices: _Indices, *seed: int) -> None:
        self.indices, self.seed = indices, seed
        self._epoch, self._order = -1, indices

    def __getitem__(self, position: int) -> int:
        epoch, offset = divmod(position, len(self.indices))
        if epoch != self._epoch:
            generator = np.random.default_rng((*self.seed, epoch))
            self._epoch, self._order = epoch, generator.permutation(self.indices)
        return int(self._order[offset])


class _InterleavedStream:
    """Takes one item from each of ``streams`` in turn."""

    def __init__(self, streams: Sequence[_Stream]) -> None:
        self.streams = streams

    def __getitem__(self, position: int) -> int:
        cycle, stream_index = divmod(position, len(self.streams))
        return self.streams[stream_index][cycle]


type _Stream = _ShuffledStream | _InterleavedStream


def _build_stream(indices: _Indices, groupings: Sequence[_Indices], *seed: int) -> _Stream:
    """Sample the groups of ``groupings[0]`` equally often, and so on within each group."""
    if not groupings:
        return _ShuffledStream(indices, *seed)
    keys = groupings[0][indices]
    shuffled_keys = np.random.default_rng(seed).permutation(np.unique(keys))
    return _InterleavedStream(
        [
            _build_stream(indices[keys == key], groupings[1:], *seed, number + 1)
            for number, key in enumerate(shuffled_keys)
        ]
    )


@dataclass
class BatchOrder:
    """One rank's image indices for any step, independent of the steps that were read before.

    Every domain is sampled equally often and, if ``balanced``, so is every class within it. If
    some labels are -1, a quarter to a half of every batch is unknown.
    """

    labels: Tensor
    domains: Tensor
    target_count: int
    batch_size: int
    seed: int
    balanced: bool = True
    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        labels = self.labels.numpy()
        groupings = [self.domains.numpy(), *([labels] if self.balanced else [])]
        unknown, known = np.flatnonzero(labels == UNKNOWN), np.flatnonzero(labels != UNKNOWN)
        unknown_fraction = min(max(len(unknown) / len(labels), 0.25), 0.5)
        rank_size = self.batch_size // self.world_size
        unknown_count = max(round(unknown_fraction * rank_size), 1) if len(unknown) else 0
        self._source_streams = [
            (_build_stream(known, groupings, self.seed, 1), rank_size - unknown_count),
            (_build_stream(unknown, groupings, self.seed, 2), unknown_count),
        ]
        self._target_stream = _ShuffledStream(np.arange(self.target_count), self.seed, 3)

    def get_source_indices(self, step: int) -> list[int]:
        indices = [
            i for stream, count in self._source_streams for i in self._take(stream, step, count)
        ]
        # Methods treat the start of a batch differently, so its order must not follow the classes.
        np.random.default_rng((self.seed, 4, step, self.rank)).shuffle(indices)
        return indices

    def get_target_indices(self, step: int) -> list[int]:
        count = self.batch_size // self.world_size if self.target_count else 0
        return self._take(self._target_stream, step, count)

    def _take(self, stream: _Stream, step: int, count: int) -> list[int]:
        start = (step * self.world_size + self.rank) * count
        return [stream[position] for position in range(start, start + count)]
