"""Time each feature beside its baseline, and print the ratios. Above 1, ours costs less."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import get_args

import torch

from . import (
    deployment,
    edges,
    files,
    formulas,
    images,
    scaling,
    startup,
    steps,
    style,
    tables,
    teacher,
)
from .timing import Bench, Cases, Row

BENCHMARKS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    "gpsa": style.measure_gpsa,
    "gpsa-1d-3d": style.measure_gpsa_1d_3d,
    "gpsa-compiled": style.measure_compiled_gpsa,
    "layers": style.measure_other_layers,
    "inserted": style.measure_inserted_model,
    "debug": steps.measure_debug_step,
    "debug-compiled": partial(steps.measure_debug_step, compiled=True),
    "kase": steps.measure_kase_step,
    "teacher": teacher.measure_teacher,
    "edges": edges.measure_edges,
    "formulas": formulas.measure_formulas,
    "decoding": images.measure_decoding,
    "feature-cache": images.measure_feature_cache,
    "masks": files.measure_masks,
    "prediction": deployment.measure_prediction,
    "loading": deployment.measure_loading,
    "fitting": deployment.measure_fitting,
    "startup": startup.measure_startup,
    "scaling": scaling.measure_scaling,
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--cases", choices=get_args(Cases), default="usual")
    parser.add_argument("--seconds", type=float, default=2.0, help="the least for each case")
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    parser.add_argument("--devices", nargs="+", choices=devices, default=devices)
    parser.add_argument("--out", type=Path, help="write the summary table to this file")
    options, summaries = parser.parse_args(arguments), []
    for device in options.devices:
        bench, rows = Bench(options.cases, device, options.seconds), list[Row]()
        for name in options.only:
            print(f"Timing {name} on {device}", file=sys.stderr)
            torch.manual_seed(0)
            rows += BENCHMARKS[name](bench)
        summaries.append(f"On {bench.hardware}.\n\n{tables.format_summary(rows)}\n")
        print(tables.format_cases(rows), summaries[-1], sep="\n\n")
    if options.out:
        options.out.write_text("\n".join(summaries), "utf-8")


if __name__ == "__main__":
    main()
