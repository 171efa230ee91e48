"""The suite's results as Markdown tables."""

from collections.abc import Callable, Mapping, Sequence

from .benchmark import Result
from .suite_tasks import GROUP_TITLES, HELD_OUT_DOMAINS
from .tables import format_cell, format_markdown_table

_DETAIL_METRICS = ("h_score", "acc_known", "acc_unknown", "auroc", "closed_set_accuracy")


def format_suite_tables(results: Mapping[str, Sequence[Result]]) -> dict[str, str]:
    """Return the tables by file name. ``results`` holds the rows of each labelled configuration."""
    return {
        "suite.md": _format_summary(results, lambda row: True),
        "suite_held_out.md": _format_summary(results, _is_held_out),
        "suite_sources.md": format_suite_details(next(iter(results.values()))),
    }


def format_suite_details(rows: Sequence[Result]) -> str:
    """Return one configuration's metrics for each kind of test and source."""
    lines = [["Test", "Source", *_DETAIL_METRICS]]
    for group, title in GROUP_TITLES.items():
        members = [row for row in rows if row["group"] == group]
        for source in dict.fromkeys(row["source"] for row in members):
            source_rows = [row for row in members if row["source"] == source]
            lines.append([title, source, *(format_cell(source_rows, m) for m in _DETAIL_METRICS)])
    return format_markdown_table(lines)


def _is_held_out(row: Result) -> bool:
    return row["source"] in HELD_OUT_DOMAINS or row["target"] in HELD_OUT_DOMAINS


def _format_summary(
    results: Mapping[str, Sequence[Result]], is_selected: Callable[[Result], bool]
) -> str:
    selected = {label: list(filter(is_selected, rows)) for label, rows in results.items()}
    present = {row["group"] for rows in selected.values() for row in rows}
    groups = [group for group in GROUP_TITLES if group in present]
    lines = [["", *map(GROUP_TITLES.__getitem__, groups)]]
    for label, rows in selected.items():
        cells = [
            format_cell(
                [row for row in rows if row["group"] == group],
                "acc_unknown" if group == "unrelated" else "h_score",
            )
            for group in groups
        ]
        lines.append([label, *cells])
    return format_markdown_table(lines)
