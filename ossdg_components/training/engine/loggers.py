"""Lightning Fabric's loggers for a run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..config.settings import Settings
from ..runs.files import LOG_DIRECTORY


@contextmanager
def open_loggers(
    settings: Settings, run_directory: Path, custom_loggers: Sequence[Any]
) -> Iterator[list[Any]]:
    """Yield the loggers that ``settings`` name and ``custom_loggers``, and finalize them."""
    from lightning_fabric.loggers import CSVLogger, TensorBoardLogger

    logger_classes = {"csv": CSVLogger, "tensorboard": TensorBoardLogger}
    names = [settings.logger] if isinstance(settings.logger, str) else settings.logger
    try:
        loggers = [logger_classes[name](run_directory / LOG_DIRECTORY, name) for name in names]
    except ModuleNotFoundError:
        raise ValueError("logger 'tensorboard' needs: pip install tensorboard") from None
    loggers += custom_loggers
    status = "failed"
    try:
        yield loggers
        status = "success"
    finally:
        for logger in loggers:
            logger.finalize(status)
