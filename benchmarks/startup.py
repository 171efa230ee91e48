"""Starting Python with the package, beside starting it with torch."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from .timing import Bench, Row


def _run_python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)


def measure_startup(bench: Bench) -> Iterator[Row]:
    times = bench.measure_median_times(
        {
            "torch": partial(_run_python, "-c", "import torch"),
            "`import ossdg_components`": partial(_run_python, "-c", "import ossdg_components"),
            "`ossdg --help`": partial(_run_python, "-m", "ossdg_components", "--help"),
        }
    )
    baseline = times.pop("torch")
    for name, time in times.items():
        yield Row(name, "`import torch`", "a new process", baseline, time)
