"""A benchmark's results as a Markdown table."""

from collections.abc import Sequence
from statistics import fmean, stdev

from ...data import PROTOCOLS
from ...methods.registry import list_methods
from ..reports.evaluation import METRIC_NAMES
from .benchmark import Result
from .published import PUBLISHED


def format_table(rows: Sequence[Result]) -> str:
    """Return a Markdown table of one protocol's results, with the published rows beneath.

    The first columns give the h-score of each source; with a target, the mean accuracy of each
    pair; and with ``leave_one_out``, the h-score of each target. With ``closed_set`` they give the
    closed-set accuracy. The rest are means over all pairs. Each cell is the mean over seeds and
    their standard deviation, in percent. Rows whose settings differ get separate lines.

    Args:
        rows: from :func:`benchmark`, for one or more methods.

    Example:
        >>> row = dict(protocol="office31", method="erm", preset="quick", source="amazon", acc=0.5)
        >>> print(format_table([{**row, "seed": 0}]).splitlines()[2].split())
        ['|', 'erm,', 'quick', '|', '1', '|', '50.0', '|']
    """
    kinds = {_get_kind(row) for row in rows}
    if len(kinds) != 1:
        raise ValueError(
            "rows must share one protocol, and either all or none may use a target, leave_one_out "
            f"or closed_set; got {len(kinds)} such kinds. Make one table for each."
        )
    protocol_name, adaptation, leave_one_out, closed_set = kinds.pop()
    protocol = PROTOCOLS[protocol_name]
    headline = "closed_set_accuracy" if closed_set else "acc" if adaptation else "h_score"
    label, pairs = "{source}", protocol.pairs
    if leave_one_out:
        label, pairs = "to {target}", tuple(("", domain) for domain in protocol.domains)
    elif adaptation:
        label, pairs = "{source} to {target}", protocol.adaptation_pairs or pairs
    all_columns = list(dict.fromkeys(label.format(source=s, target=t) for s, t in pairs))
    present = [name for name in all_columns if any(label.format(**row) == name for row in rows)]
    columns = present if len(all_columns) > 1 else []
    metrics = [name for name in METRIC_NAMES if any(row.get(name) is not None for row in rows)]

    lines = [["Method", "Seeds", *columns, *metrics]]
    for name, group in _group_rows(rows).items():
        cells = [
            format_cell([r for r in group if label.format(**r) == c], headline) for c in columns
        ]
        cells += [format_cell(group, metric) for metric in metrics]
        lines.append([name, str(len({row["seed"] for row in group})), *cells])
    published = {} if leave_one_out or closed_set else PUBLISHED.get(protocol_name, {})
    for method in dict.fromkeys(row["method"] for row in rows if row["method"] in published):
        figures = dict(zip(all_columns, published[method].by_column, strict=False))
        means = published[method]._asdict() if present == all_columns else {}
        values = [*map(figures.get, columns), *map(means.get, metrics)]
        cells = ["" if value is None else f"{value:.2f}" for value in values]
        lines.append([f"{method}, published", "", *cells])
    return format_markdown_table(lines)


def format_markdown_table(lines: Sequence[Sequence[str]]) -> str:
    """Align the cells of ``lines``, the first of which is the header."""
    header, *body = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    separator = ["-" * width for width in widths]
    padded = (map(str.ljust, line, widths, strict=True) for line in (header, separator, *body))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)


def _get_kind(row: Result) -> tuple[str, bool, bool, bool]:
    spec = list_methods().get(row["method"])
    adaptation = row.get("adaptation", spec is not None and spec.method_class.needs_target)
    return (
        row["protocol"],
        adaptation,
        row.get("leave_one_out", False),
        row.get("closed_set", False),
    )


def _group_rows(rows: Sequence[Result]) -> dict[str, list[Result]]:
    """Group by method, preset and settings. A name shows the settings that tell groups apart."""
    by_recipe: dict[str, list[Result]] = {}
    for row in rows:
        by_recipe.setdefault(f"{row['method']}, {row['preset']}", []).append(row)
    groups: dict[str, list[Result]] = {}
    for recipe, members in by_recipe.items():
        settings = [row.get("settings", {}) for row in members]
        names = dict.fromkeys(name for values in settings for name in values)
        varied = [
            name for name in names if len({repr(values.get(name)) for values in settings}) > 1
        ]
        for row, values in zip(members, settings, strict=True):
            suffix = "".join(f", {name}={values.get(name)}" for name in varied)
            groups.setdefault(recipe + suffix, []).append(row)
    return groups


def format_cell(rows: Sequence[Result], metric: str) -> str:
    by_seed: dict[int, list[float]] = {}
    for row in rows:
        if row.get(metric) is not None:
            by_seed.setdefault(row["seed"], []).append(100 * row[metric])
    means = [fmean(values) for values in by_seed.values()]
    if not means:
        return ""
    return f"{fmean(means):.1f}" + (f" ± {stdev(means):.1f}" if len(means) > 1 else "")
