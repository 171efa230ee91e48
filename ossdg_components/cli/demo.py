"""Train a method and a baseline on built-in digits, offline."""

from itertools import count
from pathlib import Path
from typing import Any

from ..data.demo import DEMO_KNOWN, DEMO_TARGETS, write_demo_data
from ..training import evaluate, train, write_report

_SETTINGS: dict[str, Any] = {
    "preset": "quick",
    "backbone": "small",
    "pretrained": False,
    "image_size": 32,
    "crop": 0.8,
    "lr": 0.02,
    "backbone_lr_scale": 1.0,
    "batch_size": 32,
    "validations": 8,
}


def add_arguments(parser: Any, arguments: list[str]) -> None:
    parser.add_argument("--out", help="the output directory; by default ossdg-demo")
    parser.add_argument(
        "--steps", type=int, help="the number of training steps of each run; by default 400"
    )


def run_command(out: str = "ossdg-demo", steps: int = 400) -> None:
    """Write the data, two runs and their reports into a new numbered directory under ``out``."""
    root = Path(out).expanduser()
    directory = next(path for number in count(1) if not (path := root / str(number)).exists())
    data = write_demo_data(directory / "data")
    lines = []
    for method in ("erm", "debug"):
        print(f"Training {method} on the digits {', '.join(DEMO_KNOWN)} of the domain 'paper'")
        run = train(
            method,
            data / "paper",
            directory / method,
            known=DEMO_KNOWN,
            report=True,
            masks=data / "masks",
            steps=steps,
            **_SETTINGS,
        )
        assert run is not None
        results = [evaluate(run, data / name, name=name) for name in DEMO_TARGETS]
        write_report(directory / f"{method}.html", run, results, training_views=True)
        lines += [f"{method:6}{result}" for result in results]
    print("\nUnseen domains, with the unseen digits 7, 8 and 9, in percent:", *lines, sep="\n")
    print(f"\nReport: {directory / 'debug.html'}")
    print(f"Next:   ossdg predict {directory / 'debug'} {data / 'faded'}")
