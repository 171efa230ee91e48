"""Write a run as one verified ONNX file or torch.export program."""

import logging
from typing import Any

from ..training import load_run


def add_arguments(parser: Any, arguments: list[str]) -> None:
    parser.add_argument("run", help="the directory of a saved run")
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="the output file: .onnx for ONNX, or .pt2 for torch.export; by default model.onnx",
    )


def run_command(run: str, out: str = "model.onnx") -> None:
    logging.getLogger("onnxscript").setLevel(logging.ERROR)  # notes on skipped optimisations
    load_run(run, device="cpu").export(out)
    print(f"Saved {out}. On test images of several sizes, its outputs match the run's.")
