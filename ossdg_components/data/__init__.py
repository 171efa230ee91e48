"""Directories, list files, data sets, the benchmarks' protocols and the demo data."""

from .class_names import UNKNOWN_NAME
from .demo import DEMO_KNOWN, DEMO_SOURCE_UNKNOWN, DEMO_TARGETS, write_demo_data
from .image_set import ImageSet
from .protocols import PROTOCOLS, Protocol
from .reading import DataSource, find_images, read_labelled

__all__ = [
    "DEMO_KNOWN",
    "DEMO_SOURCE_UNKNOWN",
    "DEMO_TARGETS",
    "PROTOCOLS",
    "UNKNOWN_NAME",
    "DataSource",
    "ImageSet",
    "Protocol",
    "find_images",
    "read_labelled",
    "write_demo_data",
]
