"""Splitting a list file into rows, and finding its column of image paths."""

import csv
import json
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from .directories import StrPath, has_image_suffix

_DELIMITERS = ("\t", ",", ";", "|", None, " ")  # None: a path, blanks, and the label
_MAX_PREAMBLE_ROWS = 50
_MAX_LINE_LENGTH = 100_000
_SUFFIX_END = re.compile(r"\.\w{3,4}(?=[\"']?[\s,;])")
_LAST_INTEGER = re.compile(r"[\s,;]\"?(-?\d+)\"?$")


@dataclass(frozen=True)
class Row:
    line_number: int
    path: str
    """Relative to the table's root, or absolute."""
    cells: dict[int, str]
    """The other non-empty cells, by column index."""


@dataclass(frozen=True)
class Table:
    file: Path
    root: Path
    header: dict[int, str]
    rows: list[Row]
    """In the order of a directory scan."""


def read_table(file: Path, list_root: StrPath | None) -> Table:
    """Read a list whose delimiter, path column and root are those that give an existing file."""
    with file.open("rb") as binary_stream:
        encoding = json.detect_encoding(binary_stream.read(4))  # by the byte order mark, or UTF-8
    try:
        with file.open(encoding=encoding) as stream:
            lines = stream.readlines()
    except UnicodeDecodeError:
        raise ValueError(
            f"{file} must be an image, a directory or a list file encoded as UTF-8 or UTF-16. "
            "In a spreadsheet, save it as 'CSV UTF-8'."
        ) from None
    if max(map(len, lines), default=0) > _MAX_LINE_LENGTH:
        raise ValueError(f"{file} has a line of more than {_MAX_LINE_LENGTH:,} characters")
    default_roots = [file.parent, Path(os.path.abspath(file)).parent.parent]
    roots = [Path(list_root).expanduser()] if list_root else default_roots
    delimiter, root, column = _find_layout(file, lines, roots)
    header: list[str] = []
    rows = []
    for line_number, cells in _split_rows(file, lines, delimiter):
        cell = cells[column] if column < len(cells) else ""
        if not (path := _find_file(root, cell)) and column == 0:
            # The row has another delimiter, or its path contains the delimiter without quotes.
            plain_cells = _split_plain_line(lines[line_number - 1].strip())
            if path := _find_file(root, plain_cells[0]):
                cells = plain_cells
        if path:
            others = {index: text for index, text in enumerate(cells) if text and index != column}
            rows.append(Row(line_number, path, others))
        elif cells[0].startswith("#") and (rows or has_image_suffix(cell)):
            continue
        elif not rows and not any(map(has_image_suffix, cells)) and not _is_entry(cell, cells):
            header = max(cells, header, key=lambda row: sum(map(bool, row)))
        elif cells != header:
            raise _create_missing_file_error(file, line_number, root, cell)
    rows.sort(key=lambda row: row.path.split("/"))
    return Table(file, root, {index: text for index, text in enumerate(header) if text}, rows)


def _is_entry(path: str, cells: list[str]) -> bool:
    """Whether a row before the first existing file is a path and a label, and so not a header."""
    return cells[-1].lstrip("-").isdigit() and " " not in path and ("/" in path or "." in path)


def _find_layout(
    file: Path, lines: list[str], roots: Sequence[Path]
) -> tuple[str | None, Path, int]:
    """Return the delimiter, the root and the path column that give the first existing file."""
    layouts: list[tuple[str | None, Path, int, int]] = []
    for delimiter in _DELIMITERS:
        rows = islice(_split_rows(file, lines, delimiter, strict=False), _MAX_PREAMBLE_ROWS)
        matches = (
            (delimiter, root, column, line_number)
            for line_number, cells in rows
            if delimiter is None or len(cells) > 1
            for root in roots
            for column, cell in enumerate(cells)
            if _find_file(root, cell) and (has_image_suffix(cell) or root / cell != file)
        )
        layouts += islice(matches, 1)
    if layouts:
        return min(layouts, key=lambda layout: layout[3])[:3]
    rows = islice(_split_rows(file, lines, None), _MAX_PREAMBLE_ROWS)
    paths = [(line_number, cells[0]) for line_number, cells in rows]
    if not paths or (len(paths) == 1 and "." not in paths[0][1]):
        raise ValueError(f"{file} lists no images")
    line_number, path = next((pair for pair in paths if has_image_suffix(pair[1])), paths[0])
    raise _create_missing_file_error(file, line_number, roots[0], path)


def _split_rows(
    file: Path, lines: list[str], delimiter: str | None, *, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the stripped cells of each row that is not empty."""
    if delimiter is None:
        for line_number, line in enumerate(lines, 1):
            if any(cells := _split_plain_line(line.strip().rstrip(",;"))):
                yield line_number, cells
        return
    stripped = (line.rstrip(" \n") + "\n" for line in lines)
    reader = csv.reader(stripped, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        if strict:
            raise ValueError(f"{file}, line {reader.line_num}: invalid CSV: {error}") from None


def _split_plain_line(line: str) -> list[str]:
    """Split ``path label``, where both may contain blanks, after the path's suffix."""
    ends = [match.end() for match in _SUFFIX_END.finditer(line) if has_image_suffix(match[0])]
    if has_image_suffix(line.rstrip("\"'")):
        path, label = line, ""
    elif ends:
        path, label = line[: ends[-1]], line[ends[-1] :].lstrip("\"'").lstrip().lstrip(",;")
    elif match := _LAST_INTEGER.search(line):
        path, label = line[: match.start()].rstrip().rstrip(",;"), match[1]
    else:
        path, label = line, ""
    return [path.strip().strip('"'), label.strip().strip('"')]


def _find_file(root: Path, cell: str) -> str | None:
    """Return the path as the file system spells it. macOS and Linux compose accents differently."""
    path = posixpath.normpath(cell.replace("\\", "/"))
    spellings = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next((item for item in spellings if os.path.isfile(os.path.join(root, item))), None)


def _create_missing_file_error(file: Path, line_number: int, root: Path, path: str) -> ValueError:
    return ValueError(
        f"{file}, line {line_number}: there is no file {str(root / path)[:300]!r}. Each row must "
        "have an image's path; list_root sets the directory that paths are relative to."
    )
