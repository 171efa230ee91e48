"""Errors that name a missing optional package or a failed download."""

from collections.abc import Iterator
from contextlib import contextmanager


class MissingExtraError(ModuleNotFoundError):
    """A feature needs a package from one of the extras."""


@contextmanager
def require_extra(extra: str = "train") -> Iterator[None]:
    """Turn a failed import into one line with the command that installs ``extra``."""
    try:
        yield
    except MissingExtraError:
        raise
    except ModuleNotFoundError as error:
        command = f'pip install ".[{extra}]"'
        raise MissingExtraError(
            f"This needs {error.name}. In a clone of ossdg_components, run: {command}",
            name=error.name,
        ) from None


@contextmanager
def explain_download_errors(model_name: str, offline_advice: str) -> Iterator[None]:
    """Name the model whose weights failed to load, and what to do without a network."""
    try:
        yield
    except MissingExtraError:
        raise
    except Exception as error:  # the hub's errors share no base class
        raise ValueError(
            f"Cannot load the pretrained weights of {model_name}: {error!s:.300}\n"
            f"Without a network, {offline_advice}."
        ) from error
