"""Reading the labels of a list file, and naming its classes."""

import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from decimal import Decimal

from .._checks import UNKNOWN
from .class_names import UNKNOWN_NAME, format_names, normalize_name
from .directories import find_split_names, has_image_suffix
from .image_set import ImageSet
from .tables import Row, Table

_LABEL_HEADER = re.compile(r"(label|class|classes|target|category|y)s? ?(name|id|idx|index)?")
_SPLIT_HEADERS = ("split", "set", "subset", "partition", "usage", "phase")
_NUMBER = re.compile(r"[+-]?\d{1,18}([.,]\d+)?(e[+-]\d\d)?", re.IGNORECASE)
_STARTS_WITH_INTEGER = re.compile(r"-?\d+($|[\s,;.])")
_NUMBERED_NAME = re.compile(r"\d+\.?[\w-]*[^\W\d][\w-]*")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_SEVERAL_NUMBERS = re.compile(r"-?[\d.]+([\s,;]+-?[\d.]+)+")
_MISSING_VALUES = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "#N/A", "#REF!")


def label_table(table: Table) -> ImageSet:
    """Return the table's images with their class names."""
    column = _choose_label_column(table)
    texts = [row.cells.get(column, "") for row in table.rows]
    texts = [unicodedata.normalize("NFC", text).replace("\N{MINUS SIGN}", "-") for text in texts]
    for row, text in zip(table.rows, texts, strict=True):
        if text in _MISSING_VALUES and not (text and text in row.path.split("/")):
            raise _create_label_error(table, row, text, "is missing. Use -1 for unknown")
        is_several = _SEVERAL_NUMBERS.fullmatch(text) and not _NUMBER.fullmatch(text)
        if is_several or has_image_suffix(text) or "\n" in text:
            raise _create_label_error(table, row, text, "must be one number or class name")
    names_by_number: dict[int, str] = {}
    if all(map(_NUMBER.fullmatch, texts)):
        numbers = _parse_numbers(table, texts)
        names_by_number = _name_labels([row.path for row in table.rows], numbers)
        names = [names_by_number.get(number, UNKNOWN_NAME) for number in numbers]
    else:
        _check_spellings(table, texts)
        names = [UNKNOWN_NAME if text in ("-1", "-1.0") else text for text in texts]
    first_rows: dict[str, tuple[Row, str]] = {}
    for row, name, text in zip(table.rows, names, texts, strict=True):
        first_row, first_name = first_rows.setdefault(row.path, (row, name))
        if name != first_name:
            cause = f"differs from that of the same file on line {first_row.line_number}"
            raise _create_label_error(table, row, text, cause)
    return ImageSet(
        table.root,
        tuple(str(table.root / row.path) for row in table.rows),
        tuple(names),
        list_labels=tuple((name, number) for number, name in names_by_number.items()),
    )


def _create_label_error(table: Table, row: Row, text: str, cause: str) -> ValueError:
    return ValueError(
        f"{table.file}, line {row.line_number}: the label {text[:80]!r} of {row.path} {cause}"
    )


def _choose_label_column(table: Table) -> int:
    indices = sorted({index for row in table.rows for index in row.cells})
    rows = sorted(table.rows, key=lambda row: row.line_number)
    columns = {index: [row.cells.get(index, "") for row in rows] for index in indices}
    headers = {index: normalize_name(table.header.get(index, "")) for index in indices}
    for index, values in columns.items():
        if headers[index] in _SPLIT_HEADERS and (splits := find_split_names(sorted(set(values)))):
            raise ValueError(
                f"{table.file} mixes the splits {format_names(splits)} in its column "
                f"{table.header[index]!r}. Save one list for each split."
            )
    candidates = [index for index in indices if _LABEL_HEADER.fullmatch(headers[index])]
    if not candidates:
        # pandas writes its row index first, with an empty header.
        has_index = bool(table.header) and 0 not in table.header
        candidates = [
            index
            for index in indices
            if not (index == 0 and has_index) and headers[index] not in _SPLIT_HEADERS
        ]
        if len(candidates) > 1:
            candidates = [i for i in candidates if not _is_row_counter(columns[i])] or candidates
    if not candidates:
        raise ValueError(f"{table.file} must hold rows of a path and a label, but lacks labels")
    distinct_counts = {len(set(columns[index])) for index in candidates}
    if distinct_counts == {len(set(zip(*(columns[i] for i in candidates), strict=True)))}:
        # The columns define the same classes. Names identify them better than numbers.
        return min(candidates, key=lambda index: all(map(_NUMBER.fullmatch, columns[index])))
    if len(exact := [index for index in candidates if headers[index] == "label"]) == 1:
        return exact[0]
    descriptions = (table.header.get(index, f"column {index + 1}") for index in candidates)
    raise ValueError(
        f"{table.file} has several columns that could be the label: {format_names(descriptions)}. "
        "Give one of them the header 'label'."
    )


def _is_row_counter(values: list[str]) -> bool:
    return any(values == [str(start + i) for i in range(len(values))] for start in (0, 1))


def _parse_numbers(table: Table, texts: list[str]) -> list[int]:
    has_plain_integers = any(text.isdigit() for text in texts)
    numbers = []
    for row, text in zip(table.rows, texts, strict=True):
        if has_plain_integers and _THOUSANDS.fullmatch(text):
            raise _create_label_error(table, row, text, "is ambiguous. Remove the separator")
        value = Decimal(text.replace(",", "."))
        if value != int(value) or value < UNKNOWN:
            raise _create_label_error(table, row, text, "must be an integer of at least -1")
        numbers.append(int(value))
    return numbers


def _check_spellings(table: Table, texts: list[str]) -> None:
    """Reject ``?``, ``3 # note`` or a lone word among numbers, and ``Dog`` beside ``dog``.

    Directories' names are always valid, and so are single letters that differ in case.
    """
    directories = {part for row in table.rows for part in row.path.split("/")[:-1]}
    spellings: dict[str, str] = {}
    counts = Counter(texts)
    is_numbered = 2 * sum(bool(_STARTS_WITH_INTEGER.match(text)) for text in texts) > len(texts)
    for row, text in zip(table.rows, texts, strict=True):
        is_name = counts[text] > 1 and (text[0].isalpha() or _NUMBERED_NAME.fullmatch(text))
        if is_numbered and not (is_name or text in directories or text.lstrip("-").isdigit()):
            raise _create_label_error(table, row, text, "must be one number or class name")
        other = spellings.setdefault(normalize_name(text), text)
        if other != text and len(text) > 1 and not {text, other} <= directories:
            cause = f"differs from {other!r} only in case or separators. Use one spelling"
            raise _create_label_error(table, row, text, cause)


def _name_labels(paths: list[str], labels: list[int]) -> dict[int, str]:
    """Name each label after its directory, or else after its number.

    Names are taken from one depth where possible, and tolerate a minority of relabelled files, so
    that lists of the same tree agree.
    """
    by_directory: dict[str, Counter[int]] = defaultdict(Counter)
    for path, label in zip(paths, labels, strict=True):
        if label != UNKNOWN:
            by_directory[posixpath.dirname(path)][label] += 1
    totals: Counter[int] = Counter()
    by_name: dict[str, Counter[int]] = defaultdict(Counter)
    depths: dict[tuple[int, str], int] = {}
    dominated: dict[int, list[list[str]]] = defaultdict(list)
    for directory, counts in by_directory.items():
        totals.update(counts)
        parts = directory.split("/")
        for name in set(parts) - {"", ".."}:
            by_name[name].update(counts)
            for label in counts:
                depths.setdefault((label, name), parts.index(name))
        label, count = counts.most_common(1)[0]
        if 2 * count > counts.total():
            dominated[label].append(parts)
    candidates: dict[int, dict[int, str]] = {label: {} for label in sorted(totals)}
    for name, counts in sorted(by_name.items()):
        owners = [label for label, count in counts.items() if 2 * count > totals[label]]
        if len(owners) != 1 or 2 * counts[label := owners[0]] <= counts.total():
            continue
        # A label that also dominates other directories merges several classes.
        if all(name in parts for parts in dominated[label]):
            candidates[label][depths[label, name]] = name
    votes = Counter(depth for by_depth in candidates.values() for depth in by_depth)
    sign = 1 if len(totals) > 1 else -1  # every directory above a lone class is a candidate
    names = {
        label: by_depth[min(by_depth, key=lambda d: (-votes[d], sign * d))]
        if by_depth
        else str(label)
        for label, by_depth in candidates.items()
    }
    return names if len(set(names.values())) == len(names) else {n: str(n) for n in names}
