"""Mapping images of more than 8 bits to the levels 0 to 255."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type ValueRange = tuple[float, float]
"""The values that become 0 and 255 in an image of more than 8 bits."""

_UNIT_SCALE: ValueRange = (0.0, 1.0)
_INTEGER_SCALES: tuple[ValueRange, ...] = ((0.0, 255.0), (0.0, 65535.0))
_PIXEL_OUTLIER_FRACTION = 0.005
_IMAGE_OUTLIER_FRACTION = 0.05
# Values that span at least this fraction of a full scale are shown on that scale.
_MIN_IMAGE_SPAN, _MIN_DATASET_SPAN = 1 / 8, 1 / 2


class ValueStatistics(NamedTuple):
    """An image's lowest and highest values, without outliers such as dead pixels."""

    low: float
    high: float
    is_float: bool

    @property
    def is_unit_scale(self) -> bool:
        return self.is_float and self.low >= 0 and self.high <= 1


def check_value_range(value_range: Sequence[float]) -> None:
    if len(value_range) != 2 or not -math.inf < value_range[0] < value_range[1] < math.inf:
        raise ValueError(
            f"value_range must be finite (low, high) with low < high, got {value_range}"
        )


def measure_values(values: NDArray[Any]) -> ValueStatistics:
    sample = values.astype(np.float32).ravel()
    sample = sample[np.abs(sample) < 1e37]  # neither NaN, inf nor float32's no-data value
    if not sample.size:
        raise ValueError("it has no finite pixel values")
    low, high = _trim_outliers(sample, sample, _PIXEL_OUTLIER_FRACTION)
    return ValueStatistics(low, high, values.dtype.kind == "f")


def choose_image_range(values: NDArray[Any], value_range: Sequence[float] | None) -> ValueRange:
    """Return the range for one image: ``value_range`` if given, or else what a viewer uses."""
    if value_range is None:
        return _expand_to_full_scale(measure_values(values), _MIN_IMAGE_SPAN)
    low, high = value_range
    # Black to white is 0 to 1 in a float file and 0 to 65,535 in an integer one.
    is_float = values.dtype.kind == "f"
    if (low, high) == _UNIT_SCALE and not is_float and values.max() > 1:
        return _expand_to_full_scale(measure_values(values), 0)
    if (low, high) in _INTEGER_SCALES and is_float and measure_values(values).is_unit_scale:
        return _UNIT_SCALE
    return low, high


def choose_dataset_range(
    statistics: Sequence[tuple[str, ValueStatistics]], *, has_8_bit_images: bool
) -> ValueRange:
    """Return one range for all of these named images."""
    integer_names = [name for name, item in statistics if not item.is_float]
    unit_names = [name for name, item in statistics if integer_names and item.is_unit_scale]
    kept = [item for _, item in statistics if not (unit_names and item.is_unit_scale)]
    lows, highs, _ = np.array(kept).T
    combined = ValueStatistics(
        *_trim_outliers(lows, highs, _IMAGE_OUTLIER_FRACTION), is_float=not integer_names
    )
    # Beside 8-bit images, these are probably ordinary pictures, which must keep their contrast.
    min_span = _MIN_IMAGE_SPAN if has_8_bit_images or unit_names else _MIN_DATASET_SPAN
    value_range = _expand_to_full_scale(combined, min_span)
    if unit_names and value_range not in _INTEGER_SCALES:
        raise ValueError(
            f"No value range fits both {unit_names[0]}, with floats in [0, 1], and "
            f"{integer_names[0]}, with integers in about [{combined.low:g}, {combined.high:g}]. "
            "Save the images on one scale."
        )
    return value_range


def scale_to_uint8(values: NDArray[Any], value_range: ValueRange) -> NDArray[np.uint8]:
    """Map ``value_range`` linearly to 0..255. Values outside it are clipped, and NaN becomes 0."""
    low, high = value_range
    levels = values.astype(np.float64)
    levels -= low
    levels *= 255 / (high - low)
    np.fmin(np.fmax(levels, 0, out=levels), 255, out=levels)
    if values.shape[2:] == (4,):
        levels[..., 3] = values[..., 3] / 257  # 16-bit alpha is always on its full scale
    return np.rint(levels, out=levels).astype(np.uint8)


def _trim_outliers(lows: NDArray[Any], highs: NDArray[Any], fraction: float) -> ValueRange:
    """Return the extremes, but at most half the span of the quantiles beyond those quantiles."""
    low = float(np.quantile(lows, fraction, method="nearest"))
    high = float(np.quantile(highs, 1 - fraction, method="nearest"))
    margin = (high - low) / 2 or math.inf
    return max(float(lows.min()), low - margin), min(float(highs.max()), high + margin)


def _expand_to_full_scale(statistics: ValueStatistics, min_span: float) -> ValueRange:
    low, high, is_float = statistics
    for scale in (_UNIT_SCALE, *_INTEGER_SCALES) if is_float else _INTEGER_SCALES:
        if low >= 0 and high <= scale[1]:
            return scale if high == low or high - low >= min_span * scale[1] else (low, high)
    return (low, high) if high > low else (min(low, 0.0), max(high, 0.0))
