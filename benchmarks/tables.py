"""The rows as Markdvalues, with the goal of each feature."""

from collections.abc import Sequence
from statistics import geometric_mean

from .timing import Row

# A ratio is the baseline's cost over ours, so a goal of "at most 1.2 times" is 0.83.
GOALS = {
    ("GPSA", "written out"): "6",
    ("GPSA, tiny inputs", "written out"): "1",
    ("GPSA, compiled", "written out"): "8",
    ("GPSA, saved for backward", "written out"): "nearly 3",
    ("DSU", "written out"): "3",
    ("MixStyle", "written out"): "3",
    ("EFDMix", "written out"): "1",
    ("An inserted model in eval", "the plain model"): "0.99",
    ("A DEBUG step", "written out"): "1.7",
    ("A DEBUG step", "bare encoder passes"): "0.93",
    ("A DEBUG step, compiled", "written out"): "2",
    ("A KASE step", "bare encoder passes"): "0.91",
    ("EMATeacher.update", "the fastest of three"): "1.5; none under 1",
    ("EdgeMap", "kornia"): "1",
    ("EdgeMap", "a DEBUG step"): "50",
    **{
        (group + size, "the obvious form"): "1"
        for group in ("Losses", "Scores", "Metrics")
        for size in ("", ", one batch")
    },
    ("Masks", "the bare model"): "0.83",
    **{
        (name, "a plain timm loop"): "1.1; 3 with bfloat16"
        for name in ("`predict`", "`evaluate`", "Encoding in a first training")
    },
    ("`classify`, one image", "a plain timm loop"): "2.5 with bfloat16",
    ("`predict`, 12 megapixels", "a plain timm loop"): "4 with bfloat16",
    ("`load_run` to the first prediction", "timm"): "1",
    ("`probe` on cached images: time", "one minute"): "1",
    ("`probe` on cached images: peak memory", "2 GB"): "1",
    **{(n, "`import torch`"): "0.87" for n in ("`import ossdg_components`", "`ossdg --help`")},
}


def _format_table(header: str, lines: Sequence[Sequence[str]]) -> str:
    rule = "|---" * (header.count("|") + 1) + "|"
    return "\n".join([f"| {header} |", rule, *(f"| {' | '.join(line)} |" for line in lines)])


def _format_cost(value: float, unit: str) -> str:
    return f"{value / 1e6:,.1f} MB" if unit == "B" else f"{1e3 * value:,.3f} ms"


def format_cases(rows: Sequence[Row]) -> str:
    lines = [
        (
            *(row.feature, row.case, row.baseline),
            *(_format_cost(row.baseline_cost, row.unit), _format_cost(row.cost, row.unit)),
            f"{row.baseline_cost / row.cost:.2f}",
        )
        for row in rows
    ]
    return _format_table("Feature | Case | Baseline | Its cost | Ours | Ratio", lines)


def format_summary(rows: Sequence[Row]) -> str:
    ratios: dict[tuple[str, str], list[float]] = {}
    for row in rows:
        ratios.setdefault((row.feature, row.baseline), []).append(row.baseline_cost / row.cost)
    lines = [
        (
            *key,
            f"{geometric_mean(values):.2f}",
            f"{min(values):.2f} to {max(values):.2f}" if len(values) > 1 else "",
            GOALS.get(key, ""),
        )
        for key, values in ratios.items()
    ]
    return _format_table("Feature | Baseline | Ratio | Range | Goal", lines)
