"""Training, saved runs, evaluation, benchmarks and reports. Needs the train extra."""

from .benchmarking.benchmark import benchmark
from .benchmarking.suite import run_suite
from .benchmarking.tables import format_table
from .config.resolution import make_settings
from .config.settings import Settings
from .evaluate import evaluate
from .reports.evaluation import Evaluation
from .reports.page import write_report
from .runs.calibration import ThresholdCalibration
from .runs.classification import Classification
from .runs.loading import load_run
from .runs.run import Run
from .train import train

__all__ = [
    "Classification",
    "Evaluation",
    "Run",
    "Settings",
    "ThresholdCalibration",
    "benchmark",
    "evaluate",
    "format_table",
    "load_run",
    "make_settings",
    "run_suite",
    "train",
    "write_report",
]
