"""How stored values become the picture that the model sees. A data set has one such set of rules."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final, Literal

PixelRange = tuple[float, float]

EACH: Final = "each"
"""Every image has a range of its own."""

PixelScale = PixelRange | Literal["each"] | None
"""Without one, an image has the whole range of its type."""

_WHITES_OF_EACH = (255, 4095, 65535)


@dataclass(frozen=True, slots=True)
class Extent:
    """The darkest and the brightest pixel of an image with more than 8 bits."""

    low: float
    high: float
    is_real: bool
    is_colour: bool = False

    def range_under(self, scale: PixelScale) -> PixelRange:
        if scale is None:
            return 0, 1 if self.is_real else _WHITES_OF_EACH[-1]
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


@dataclass(frozen=True)
class PixelRules:
    """The settings of these names. A prompt keeps those that it was trained with."""

    pixel_range: PixelScale = None
    deep_colour: bool = True
    fourth_band: str = "auto"
    quick_jpeg: bool = True

    def ignores(self, seeming: str | None) -> bool:
        """Tell whether a fourth band is left out, given what it seems to be."""
        return seeming is not None and (
            self.fourth_band == "ignore" or (self.fourth_band, seeming) == ("auto", "other")
        )

    def scaled(self, extents: Iterable[Extent | None]) -> list[Extent]:
        """Return those of the images that the range applies to."""
        return [each for each in extents if each and (self.deep_colour or not each.is_colour)]


USUAL_RULES = PixelRules()


def range_text(pixel_range: PixelRange) -> str:
    return "{:g} as black to {:g} as white".format(*pixel_range)
