"""Timing candidates side by side."""

import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Literal

import torch

Cases = Literal["tiny", "usual", "unseen"]


@dataclass(frozen=True)
class Row:
    """One case of a feature: its baseline's cost and ours, in one unit."""

    feature: str
    baseline: str
    case: str
    baseline_cost: float
    cost: float
    unit: str = "s"


@dataclass(frozen=True)
class Bench:
    cases: Cases
    device: str
    seconds: float

    def select_case[T](self, *, tiny: T, usual: T, unseen: T) -> T:
        return {"tiny": tiny, "usual": usual, "unseen": unseen}[self.cases]

    def measure_median_times(
        self, candidates: Mapping[str, Callable[[], object]]
    ) -> dict[str, float]:
        """Return each candidate's median time. They alternate, so drift affects all alike."""
        names, rounds = list(candidates), list[dict[str, float]]()
        for name in names:
            self._measure_time(candidates[name])
        end = perf_counter() + self.seconds
        while len(rounds) < self.select_case(tiny=1, usual=7, unseen=7) or perf_counter() < end:
            names.reverse()  # the later one finds the input in the cache
            rounds.append({name: self._measure_time(candidates[name]) for name in names})
        return {name: median(times[name] for times in rounds) for name in candidates}

    def compare(
        self,
        feature: str,
        case: str,
        ours: Callable[[], object],
        **candidates: Callable[[], object],
    ) -> list[Row]:
        """A row for each candidate, whose name is its keyword."""
        times = self.measure_median_times({**candidates, "": ours})
        return [
            Row(feature, name.replace("_", " "), case, times[name], times[""])
            for name in candidates
        ]

    def _measure_time(self, candidate: Callable[[], object]) -> float:
        start = perf_counter()
        candidate()
        if self.device == "cuda":
            torch.cuda.synchronize()
        return perf_counter() - start

    @property
    def hardware(self) -> str:
        cpu = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
        name = torch.cuda.get_device_name() if self.device == "cuda" else cpu
        version = torch.__version__.partition("+")[0]
        return f"{name}, {torch.get_num_threads()} threads, torch {version}"
