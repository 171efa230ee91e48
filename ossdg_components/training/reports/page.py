"""One self-contained HTML page about a run."""

import os
from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

from ..._extras import require_extra
from ..._files import check_replaceable, write_text
from ...data.directories import StrPath
from ...openset.metrics import percent
from ..config.layers import flatten
from ..runs.files import VIEWS_FILE
from ..runs.run import Run
from . import mistakes, plots
from .evaluation import Evaluation

_REPORT_MARKERS = (
    b'<meta name="generator" content="ossdg_components">',
    b'<link rel="icon" href="data:,">\n<title>Run ',  # release 0.1.0
)


def check_report_path(path: StrPath) -> None:
    """Raise FileExistsError if ``path`` exists and is not an earlier report."""

    def is_report(existing_path: Path) -> bool:
        with existing_path.open("rb") as file:
            start = file.read(1024).replace(b"\r\n", b"\n")
        return any(marker in start for marker in _REPORT_MARKERS)

    check_replaceable(Path(path).expanduser(), "a report", is_report)


def write_report(
    path: StrPath,
    run: Run,
    evaluations: Sequence[Evaluation],
    *,
    gallery: bool = False,
    training_views: bool = False,
) -> None:
    """Write an HTML report of a run's evaluations, as one file that needs no network.

    For each domain it shows the metrics, known accuracy against rejection, the confusion matrix,
    figures for each class and a t-SNE plot. The loss curves and the settings follow.

    Args:
        path: a new file, or an earlier report.
        run: the run that was evaluated.
        evaluations: the results of :func:`evaluate`, one for each domain.
        gallery: also show the images and the file names of the worst mistakes.
        training_views: also show the training images that ``train(report=True)`` saved.

    Raises:
        FileExistsError: ``path`` is a file of another kind.

    Example:
        >>> run = load_run("runs/digits")
        >>> write_report("report.html", run, [evaluate(run, "digits/faded", unknown=["7"])])
        >>> "Confusion matrix" in Path("report.html").read_text("utf-8")
        True
    """
    with require_extra():
        from jinja2 import Environment, PackageLoader, StrictUndefined

    check_report_path(path)
    loader = PackageLoader(__name__.rpartition(".")[0], "")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {
        "percent": percent,
        "base64": lambda data: b64encode(data).decode(),
        "relative_to": lambda path, root: path.removeprefix(f"{root}{os.sep}"),
    }
    views_file = run.directory / VIEWS_FILE
    page = environment.get_template("report.html.j2").render(
        run=run,
        evaluations=evaluations,
        plots=plots,
        mistakes=mistakes,
        gallery=gallery,
        settings=flatten(run.settings),
        views=views_file.read_bytes() if training_views and views_file.exists() else None,
    )
    write_text(Path(path).expanduser(), page)
