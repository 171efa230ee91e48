"""Matching class names between sets of images."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

UNKNOWN_NAME = "unknown/-1"
"""The class name of images labelled -1. No directory can have it, and it is never a class."""


def normalize_name(name: str) -> str:
    """Return the form that ``Real World``, ``Real_World`` and ``real-world`` have in common."""
    folded = unicodedata.normalize("NFC", name.strip()).casefold()
    return re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", " ", folded)


def match_names(names: Iterable[str], candidates: Iterable[str]) -> dict[str, str]:
    """Pair names with candidates one to one: equal ones first, then those that normalise equally.

    Raises:
        ValueError: the pairing is ambiguous.
    """
    remaining_names = dict.fromkeys(name for name in names if name != UNKNOWN_NAME)
    remaining_candidates = dict.fromkeys(name for name in candidates if name != UNKNOWN_NAME)
    matches: dict[str, str] = {}
    for normalize in (str, lambda name: unicodedata.normalize("NFC", name), normalize_name):
        groups: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, remaining in enumerate((remaining_names, remaining_candidates)):
            for name in remaining:
                groups[normalize(name)][side].append(name)
        for left, right in groups.values():
            if len(left) == len(right) == 1:
                matches[left[0]] = right[0]
                del remaining_names[left[0]], remaining_candidates[right[0]]
            elif left and right:
                raise ValueError(
                    f"The class names {left} and {right} differ only in case or separators, so "
                    "their match is ambiguous. Spell them identically."
                )
    return matches


def format_names(names: Iterable[str], limit: int = 200) -> str:
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" * (len(names) > limit))
