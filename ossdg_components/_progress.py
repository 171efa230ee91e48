"""Progress bars that appear on a terminal only."""

from typing import Any

from tqdm import tqdm


def create_progress_bar(
    description: str, total: int, *, enabled: bool = True, **options: Any
) -> tqdm[Any]:
    """Return a bar on stderr. It is disabled if stderr is a file or a pipe."""
    defaults: dict[str, Any] = {"unit": "image", "delay": 2, "leave": False}
    disable = None if enabled else True
    return tqdm(desc=description, total=total, disable=disable, **defaults | options)
