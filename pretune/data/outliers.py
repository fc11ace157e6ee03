"""Measuring the range of images with more than 8 bits, so that neither stuck pixels nor a few odd images move it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pretune.data.pixel_range import Extent, PixelRange

# Cameras and microscopes often keep 10 to 14 bits in 16. On the full scale such an image would be black.
_WHITES = (255, 1023, 4095, 16383, 65535)
_ODD_PIXELS, _ODD_SHARE = 64, 0.02
_FEWEST_IMAGES = 8
# What sensors and maps write for a pixel that is saturated or missing.
_MARKERS, _NO_NUMBER = (65535, -9999, -32768), 1e30


def usual_range(bands: Sequence[NDArray[Any]]) -> PixelRange:
    """Return the lowest and highest value of an image, less stuck pixels, lines, small patches and missing data."""
    ends = [end for band in bands for end in _usual_ends(band)]
    return min(ends), max(ends)


def _usual_ends(band: NDArray[Any]) -> PixelRange:
    is_measured = (np.abs(band) < _NO_NUMBER) & ~np.isin(band, _MARKERS)
    if not is_measured.any():
        return (float(np.nan_to_num(band.flat[0], posinf=0, neginf=0)),) * 2
    if not is_measured.all():
        band = np.where(is_measured, band, np.quantile(band[is_measured], 0.5, method="lower"))
    smooth = _median_of_three_rows(_median_of_three_rows(band).T).ravel()
    odd = min(_ODD_PIXELS, int(_ODD_SHARE * smooth.size))
    low, high = np.partition(smooth, [odd, -1 - odd])[[odd, -1 - odd]].tolist()
    darkest, brightest = _within_reach(band, low, high)
    if band.dtype.kind == "f" or darkest < 0:
        return darkest, brightest
    # White is rounded up from this, so a few pixels just above 4,095 would darken all the others fourfold.
    return darkest, max(high, float(np.quantile(band[band <= brightest], 1 - _ODD_SHARE, method="lower")))


def range_of(usual: Sequence[PixelRange], *, is_real: bool) -> PixelRange:
    """Return one range for the images that have these usual ones."""
    lows, highs = np.sort(usual, axis=0).T
    odd = max(1, int(_ODD_SHARE * len(usual))) if len(usual) >= _FEWEST_IMAGES else 0
    low, high = _within_reach(np.array(usual), lows[odd], highs[-1 - odd])
    black, white = Extent(low, high, is_real).rounded_up(() if is_real else _WHITES)
    return black, white if white > black else black + 1


def _median_of_three_rows(values: NDArray[Any]) -> NDArray[Any]:
    padded = np.pad(values, ((1, 1), (0, 0)), mode="reflect")
    above, below = padded[:-2], padded[2:]
    return np.asarray(values.clip(np.minimum(above, below), np.maximum(above, below)))


def _within_reach(values: NDArray[Any], low: float, high: float) -> PixelRange:
    """Widen a range to the values that lie no farther beyond it than it is wide. The others are outliers."""
    near = values[(values >= low - (high - low)) & (values <= high + (high - low))]
    return (float(near.min()), float(near.max())) if near.size else (low, high)
