"""Run the CUDA tests and time the library on one GPU. It needs no download and no data."""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from . import layers
from .pipelines import Comparison, measure_pipelines

_ROOT = Path(__file__).parents[2]
_TABLE_FILE = _ROOT / "docs" / "_tables" / "gpu.md"


def format_comparisons(comparisons: Sequence[Comparison]) -> str:
    lines = [
        f"| {item.feature} | {item.baseline} | {item.baseline_time / item.time:.2f} | {item.goal} |"
        for item in comparisons
    ]
    return "\n".join(["| Feature | Baseline | Ratio | Goal |", "|---" * 4 + "|", *lines])


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="time tiny cases on the CPU, and write no table"
    )
    is_rehearsal = parser.parse_args(arguments).rehearse
    if not (is_rehearsal or torch.cuda.is_available()):
        parser.error("no CUDA device is available; --rehearse runs on the CPU")
    device, exit_status = "cpu" if is_rehearsal else "cuda", 0
    if not is_rehearsal:
        command = [sys.executable, "-m", "pytest", "-q", "-k", "cuda", "tests"]
        exit_status = subprocess.run(command, cwd=_ROOT, check=False).returncode

    results = []
    for measure in (layers.measure_layers, layers.measure_steps):
        for result in measure(device, is_rehearsal):
            print(layers.format_case(result), flush=True)
            results.append(result)
    with TemporaryDirectory() as directory:
        comparisons = list(measure_pipelines(device, is_rehearsal, Path(directory)))

    hardware = "the CPU, as a rehearsal" if is_rehearsal else torch.cuda.get_device_name()
    header = f"On {hardware}, torch {torch.__version__.partition('+')[0]}."
    if not is_rehearsal:
        header += f" The CUDA tests {'failed' if exit_status else 'passed'}."
    table = "\n\n".join((header, layers.format_summary(results), format_comparisons(comparisons)))
    print(table)
    if not is_rehearsal:
        _TABLE_FILE.write_text(table + "\n", encoding="utf-8")
    return exit_status


if __name__ == "__main__":
    raise SystemExit(main())
