"""Which values of an image with more than 8 bits are black and white. A data set has one such range."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final, Literal

PixelRange = tuple[float, float]

EACH: Final = "each"
"""Format 1 gave each image a range of its own. What was trained so is still read so."""

PixelScale = PixelRange | Literal["each"] | None
"""Without one, an image has the whole range of its type."""

# Cameras and microscopes often keep 10 to 14 bits in 16. On the full scale such an image would be black.
_WHITES = (255, 1023, 4095, 16383, 65535)
_WHITES_OF_EACH = (255, 4095, 65535)


@dataclass(frozen=True, slots=True)
class Extent:
    """The darkest and the brightest pixel of an image with more than 8 bits."""

    low: float
    high: float
    is_real: bool

    def range_under(self, scale: PixelScale) -> PixelRange:
        if scale is None:
            return 0, 1 if self.is_real else _WHITES[-1]
        if isinstance(scale, tuple):
            return scale
        return self.rounded_up(() if self.is_real else _WHITES_OF_EACH)

    def is_clipped_by(self, scale: PixelScale) -> bool:
        black, white = self.range_under(scale)
        return self.low < black or self.high > white

    def rounded_up(self, whites: Iterable[int]) -> PixelRange:
        """Return the range from 0 to the first of the whites that holds every pixel, or else just their own."""
        holding = ((0, white) for white in whites if self.low >= 0 and self.high <= white)
        return next(holding, (self.low, self.high))


def range_of(extents: list[Extent]) -> PixelRange:
    """Return one range for all these images."""
    is_real = any(each.is_real for each in extents)
    whole = Extent(min(each.low for each in extents), max(each.high for each in extents), is_real)
    black, white = whole.rounded_up(() if is_real else _WHITES)
    return black, white if white > black else black + 1


def range_text(pixel_range: PixelRange) -> str:
    return "{:g} as black to {:g} as white".format(*pixel_range)
