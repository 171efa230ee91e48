"""Compare the methods that read a target, on Office-31's six pairs. Finished runs are skipped."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ossdg_components.training import benchmark, format_table

METHODS = "dan dann osbp ovanet ati d-froda source-only self-ensemble kase".split()  # noqa: SIM905
_HELD_OUT_DOMAIN = "dslr"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.adaptation", description=__doc__)
    add = parser.add_argument
    add("--root", type=Path, required=True, help="the directory that holds office31/")
    add("--out", type=Path, required=True, help="the directory for the tables")
    add("--runs", type=Path, default="runs", help="the directory for the runs")
    add("--methods", nargs="+", default=METHODS)
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args(arguments)
    root, seeds = options.root / "office31", options.seeds
    rows = [
        row
        for method in options.methods
        for row in benchmark("office31", root, method, seeds=seeds, out=options.runs)
    ]
    held_out = [row for row in rows if _HELD_OUT_DOMAIN in (row["source"], row["target"])]
    options.out.mkdir(parents=True, exist_ok=True)
    for name, selected in (("adaptation.md", rows), ("adaptation_held_out.md", held_out)):
        (options.out / name).write_text(format_table(selected) + "\n", "utf-8")
    print(format_table(rows))


if __name__ == "__main__":
    main()
