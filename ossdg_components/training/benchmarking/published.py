"""The papers' figures, in percent: the first columns of their tables, then the means."""

from typing import NamedTuple


class PublishedFigures(NamedTuple):
    by_column: tuple[float, ...]
    """In the order of the protocol's sources or pairs. Empty if only means are given."""
    acc_known: float | None = None
    acc_unknown: float | None = None
    acc: float | None = None
    h_score: float | None = None


PUBLISHED: dict[str, dict[str, PublishedFigures]] = {
    "pacs": {  # DEBUG, Tables I, II and VIII
        "dsu-ova": PublishedFigures((42.53, 61.38, 41.13, 39.58), 53.69, 47.12, 52.37, 46.15),
        "debug": PublishedFigures((57.85, 59.05, 48.75, 52.43), 57.63, 58.07, 57.72, 54.52),
        "erm-cm": PublishedFigures((44.90, 48.31, 30.43, 41.60), 52.96, 44.53, 50.54, 41.31),
        "ada-cm": PublishedFigures((42.40, 51.81, 35.18, 42.76), 56.40, 45.64, 52.78, 43.04),
        "me-ada-cm": PublishedFigures((41.88, 51.36, 35.76, 41.60), 54.34, 46.61, 51.92, 42.65),
        "l2d-ova": PublishedFigures((64.61, 53.56, 51.15, 42.66), 43.73, 74.60, 49.91, 52.99),
        "variant-1": PublishedFigures((), 54.37, 49.28, 53.35, 48.35),
        "variant-2": PublishedFigures((), 53.805, 50.87, 53.21, 47.27),
        "variant-3": PublishedFigures((), 56.41, 52.07, 55.54, 51.93),
        "variant-4": PublishedFigures((), 55.08, 49.19, 53.91, 47.11),
        "variant-5": PublishedFigures((), 59.9, 49.58, 57.84, 52.92),
        "variant-6": PublishedFigures((), 53.42, 52.05, 53.15, 50.75),
        "variant-7": PublishedFigures((), 55.85, 54.12, 55.51, 52.93),
        "variant-8": PublishedFigures((), 56.96, 51.28, 55.82, 52.20),
    },
    "office31": {  # Tables VII and IX
        "erm": PublishedFigures((), 85.10, 27.04, 79.82, 40.69),
        "dsu-ova": PublishedFigures((), 75.75, 58.83, 74.21, 65.99),
        "domain-expansion": PublishedFigures((), 83.23, 51.6, 80.36, 63.62),
        "boundary-growth": PublishedFigures((), 68.31, 61.93, 67.73, 64.6),
        "debug": PublishedFigures((), 75.04, 65.28, 74.15, 69.40),
        "erm-cm": PublishedFigures((), 82.37, 37.60, 78.30, 51.14),
        "ada-cm": PublishedFigures((), 83.02, 34.51, 78.61, 48.50),
        "me-ada-cm": PublishedFigures((), 82.77, 41.08, 78.98, 54.69),
        "l2d-ova": PublishedFigures((), 73.97, 60.90, 72.78, 66.41),
        # KASE, with AlexNet
        "dan": PublishedFigures((77.6, 72.5, 57.0, 88.4, 60.8, 98.3), acc=75.7),
        "dann": PublishedFigures((78.3, 75.9, 57.6, 89.8, 64.0, 98.7), acc=77.4),
        "osbp": PublishedFigures((76.6, 74.9, 62.5, 94.4, 81.4, 96.8), acc=81.1),
        "ati": PublishedFigures((79.8, 77.6, 71.3, 93.5, 76.7, 98.3), acc=82.9),
        "d-froda": PublishedFigures((87.4, 78.1, 73.6, 94.4, 77.1, 98.5), acc=84.9),
        "source-only": PublishedFigures((70.3, 60.1, 53.4, 86.6, 44.8, 90.6), acc=67.6),
        "self-ensemble": PublishedFigures((74.3, 73.3, 58.0, 93.4, 63.6, 91.4), acc=75.6),
        "kase": PublishedFigures((87.0, 80.3, 78.0, 95.4, 81.8, 98.6), acc=86.9),
    },
    "office-home": {  # Tables III, IV and IX
        "erm": PublishedFigures((), 66.21, 41.62, 64.67, 49.71),
        "erm-cm": PublishedFigures((52.85, 50.51, 47.25, 52.60), 64.95, 43.79, 63.66, 50.80),
        "ada-cm": PublishedFigures((46.68, 49.31, 47.47, 50.47), 65.02, 40.44, 63.62, 48.48),
        "me-ada-cm": PublishedFigures((53.22, 48.87, 45.34, 50.77), 64.90, 40.53, 63.55, 49.55),
        "l2d-ova": PublishedFigures((57.47, 41.30, 52.25, 45.99), 58.68, 45.15, 57.83, 49.28),
        "dsu-ova": PublishedFigures((51.45, 56.60, 50.12, 45.25), 60.99, 45.22, 60.01, 50.85),
        "domain-expansion": PublishedFigures((), 67.58, 47.02, 66.3, 54.11),
        "boundary-growth": PublishedFigures((), 60.63, 52.07, 60.09, 54.97),
        "debug": PublishedFigures((57.15, 55.90, 53.45, 59.38), 63.75, 52.28, 63.03, 56.47),
    },
    "domainnet126": {  # Tables V, VI and IX
        "erm": PublishedFigures((), 46.56, 41.36, 46.48, 42.07),
        "l2d-ova": PublishedFigures((45.16, 46.77, 43.22, 47.68), 50.74, 42.37, 50.61, 45.71),
        "dsu-ova": PublishedFigures((46.04, 45.82, 41.44, 43.3), 49.61, 41.07, 49.48, 44.15),
        "domain-expansion": PublishedFigures((), 53.56, 32.28, 53.22, 39.55),
        "boundary-growth": PublishedFigures((), 32.29, 68.12, 32.85, 42.43),
        "debug": PublishedFigures((46.56, 47.16, 43.75, 48.19), 51.81, 42.92, 51.67, 46.41),
    },
    "syn2real-o": {
        "dan": PublishedFigures((), acc=62.1),
        "dann": PublishedFigures((), acc=63.4),
        "adabn": PublishedFigures((), acc=61.5),
        "osbp": PublishedFigures((), acc=52.2),
        "self-ensemble": PublishedFigures((), acc=65.3),
        "self-ensemble-kar": PublishedFigures((), acc=67.9),
        "kase": PublishedFigures((), acc=70.2),
    },
}
