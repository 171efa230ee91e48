"""From a saved run and a user's labelled images to metrics."""

from collections.abc import Sequence
from os import PathLike

from ..data import DataSource, read_labelled
from .reports.evaluation import Evaluation, evaluate_images, select_images
from .runs.run import Run


def evaluate(
    run: Run, images: DataSource, *, unknown: Sequence[str] | None = None, name: str | None = None
) -> Evaluation:
    """Compute a run's metrics on labelled images. Their classes are matched to the run's by name.

    Args:
        run: the result of :func:`load_run` or :func:`train`.
        images: class directories, a list file or a data set.
        unknown: the classes that count as unknown. Other classes that the run does not know are
            then excluded. By default, they all count as unknown.
        name: the domain's name in reports; by default its path.

    Returns:
        The metrics and each image's outcome, as an :class:`Evaluation`.

    Raises:
        ValueError: the run knows none of the classes. To measure only rejection, pass ``unknown``.

    Example:
        >>> evaluation = evaluate(load_run("runs/digits"), "digits/faded", unknown=["7", "8"])
        >>> evaluation.images.class_names
        ('0', '1', '2', '3', '7', '8')
        >>> 0 <= evaluation.metrics.h_score <= 1
        True
    """
    image_set = read_labelled(images)
    name = name or str(images if isinstance(images, str | PathLike) else image_set.root)
    return evaluate_images(run, select_images(image_set, run.class_names, unknown, name), name)
