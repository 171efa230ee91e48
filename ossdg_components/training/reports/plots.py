"""The report's plots."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..._checks import UNKNOWN
from ..._extras import require_extra
from ..._files import replace_atomically
from ...data.preprocessing import Preprocessing
from ...methods import Method
from .evaluation import Evaluation
from .tradeoff import compute_tradeoff

_KNOWN_COLOUR, _UNKNOWN_COLOUR, _THRESHOLD_COLOUR = "#1f77b4", "#222222", "#d62728"
_MAX_LEGEND_CLASSES = 20
_MAX_CURVE_POINTS = 1000


@contextmanager
def _create_figure(
    row_count: int, column_count: int, size: tuple[float, float]
) -> Iterator[tuple[Any, Any]]:
    with require_extra():
        import matplotlib
        from matplotlib.figure import Figure

    # Class names are literal: no mathtext, and text elements, so the browser supplies the glyphs.
    style = {"text.parse_math": False, "svg.fonttype": "none", "font.size": 9}
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(size, layout="constrained")
        yield figure, figure.subplots(row_count, column_count, squeeze=False)


def _render_svg(figure: Any) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Creator": None, "Date": None})
    return buffer.getvalue()


def plot_losses(history: dict[str, Any]) -> bytes:
    with _create_figure(1, 1, (4.6, 2.9)) as (figure, ((axes,),)):
        names = [*{name: None for row in history["losses"] for name in row if name != "step"}]
        steps = [row["step"] for row in history["losses"]]
        curves = [[row.get(name, np.nan) for row in history["losses"]] for name in names]
        axes.legend([axes.plot(steps, curve, marker=".", ms=2)[0] for curve in curves], names)
        axes.set(xlabel="step", ylabel="weighted loss")
        return _render_svg(figure)


def plot_validation_accuracy(history: dict[str, Any]) -> bytes:
    with _create_figure(1, 1, (4.6, 2.9)) as (figure, ((axes,),)):
        rows = history["validations"]
        axes.plot([row["step"] for row in rows], [100 * row["accuracy"] for row in rows], "o-")
        axes.axvline(history["kept_step"], color="grey", linestyle="--", label="saved weights")
        axes.set(xlabel="step", ylabel="source validation accuracy, %", ylim=(0, 103))
        axes.legend()
        return _render_svg(figure)


def plot_score_histogram(evaluation: Evaluation) -> bytes:
    threshold = evaluation.threshold
    scores, is_unknown = evaluation.scores.numpy(), (evaluation.labels == UNKNOWN).numpy()
    bins = np.histogram_bin_edges(np.append(scores, scores.dtype.type(threshold)), 30)
    groups = (
        ("known classes", ~is_unknown, _KNOWN_COLOUR),
        ("other classes", is_unknown, _UNKNOWN_COLOUR),
    )
    with _create_figure(1, 1, (4.6, 3.4)) as (figure, ((axes,),)):
        for label, mask, colour in groups:
            if mask.any():
                style = {"histtype": "stepfilled", "facecolor": (colour, 0.25), "edgecolor": colour}
                axes.hist(scores[mask], bins, label=label, **style)
        axes.axvline(threshold, color=_THRESHOLD_COLOUR, linestyle="--", label="threshold")
        axes.set(xlabel="score; images right of the threshold are rejected", ylabel="images")
        axes.legend()
        return _render_svg(figure)


def plot_tradeoff(evaluation: Evaluation) -> bytes | None:
    """Plot known accuracy against rejection, or return None if no image is known."""
    scores = np.unique(evaluation.scores.numpy())
    sampled_scores = scores[:: -(-len(scores) // _MAX_CURVE_POINTS)]
    thresholds = np.sort([*sampled_scores.tolist(), evaluation.threshold, np.inf])
    tradeoff = compute_tradeoff(evaluation, thresholds)
    if tradeoff.acc_known is None or tradeoff.acceptance is None:
        return None
    group, rejected = "unknown", tradeoff.acc_unknown
    if rejected is None:
        group, rejected = "known", 1 - tradeoff.acceptance
    x, y, index = (
        100 * rejected,
        100 * tradeoff.acc_known,
        thresholds.searchsorted(evaluation.threshold),
    )
    with _create_figure(1, 1, (4.6, 3.4)) as (figure, ((axes,),)):
        axes.plot(x, y, color=_KNOWN_COLOUR)
        label = f"threshold {evaluation.threshold:.3g}"
        axes.plot(x[index], y[index], "o", color=_THRESHOLD_COLOUR, label=label)
        axes.set(xlabel=f"{group} images rejected, %", ylabel="known accuracy, %")
        axes.set(xlim=(-2, 102), ylim=(-2, 102))
        axes.grid(alpha=0.3)
        axes.legend()
        return _render_svg(figure)


def plot_embedding(evaluation: Evaluation, class_names: Sequence[str]) -> bytes | None:
    """Plot a t-SNE of the pooled features, or return None if fewer than 5 are distinct."""
    with require_extra():
        from sklearn.manifold import TSNE

    features, labels = evaluation.features, evaluation.labels[:: evaluation.feature_stride].numpy()
    if len(features.unique(dim=0)) < 5:
        return None
    perplexity = min(30, (len(features) - 1) / 3)
    points = TSNE(perplexity=perplexity, max_iter=500, random_state=0).fit_transform(
        features.numpy()
    )
    with _create_figure(1, 1, (9.2, 4.2)) as (figure, ((axes,),)):
        from matplotlib import colormaps

        palette, handles, names = colormaps["tab10" if len(class_names) <= 10 else "tab20"], [], []
        for label in np.unique(labels):
            is_known = label != UNKNOWN
            colour = palette(label % 20) if is_known else _UNKNOWN_COLOUR
            style = {"marker": "o" if is_known else "x", "color": colour, "linewidths": 0.7}
            handles.append(axes.scatter(*points[labels == label].T, s=10, **style))
            names.append(f" {class_names[label]:.24}" if is_known else " (other classes)")
        if len(class_names) <= _MAX_LEGEND_CLASSES:
            figure.legend(handles, names, loc="outside right upper", fontsize=8, frameon=False)
        axes.set(xticks=[], yticks=[])
        return _render_svg(figure)


def save_views(
    path: Path, method: Method, batch: dict[str, torch.Tensor], preprocessing: Preprocessing
) -> None:
    """Write a grid of up to 8 training images, with a row for each of ``method.views``."""
    images, masks = batch["images"][:8], batch["masks"][:8] if "masks" in batch else None
    rows = {"image": images, **method.views(images, masks)}
    mean, std = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)
    with _create_figure(len(rows), len(images), (9.6, 1.2 * len(rows))) as (figure, grid):
        for row, (name, views) in zip(grid, rows.items(), strict=True):
            row[0].set_ylabel(name)
            for axes, view in zip(row, views.detach().float().cpu(), strict=True):
                axes.imshow((view.permute(1, 2, 0) * std + mean).clamp(0, 1).numpy())
                axes.set(xticks=[], yticks=[])
        with replace_atomically(path) as temporary_path:
            figure.savefig(temporary_path, dpi=110, metadata={"Software": None})
