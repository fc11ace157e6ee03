"""From an image file to the RGB picture that a person would see.

An ONNX export's `classify.py` holds this module and those that it imports, so they may use only NumPy and Pillow.
"""

import io
import math
import re
import struct
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, PngImagePlugin, TiffTags

from pretune.data.formats import is_heic, manageable, open_heic
from pretune.data.pixel_range import USUAL_RULES, Extent, PixelRules
from pretune.errors import UnusableImageError

# At its own limit of 1 MB, Pillow calls a PNG with a printer's colour profile or an editor's history broken.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)

# Not every format that Pillow knows: for some it would run another program on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")

_UPRIGHTING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_OPAQUE = 255
# A crop of a third of this still has as many pixels as most models take.
_QUICK_SIDE = 720
_TAG = ExifTags.Base
_PLANE_TAGS = (
    _TAG.ImageWidth,
    _TAG.ImageLength,
    _TAG.Compression,
    _TAG.Predictor,
    _TAG.Orientation,
    _TAG.RowsPerStrip,
    _TAG.TileWidth,
    _TAG.TileLength,
)


def open_image(file: bytes) -> Image.Image:
    try:
        return open_heic(file) if is_heic(file) else Image.open(io.BytesIO(file), formats=_FORMATS)
    except Image.DecompressionBombError:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) / 1e6
        raise UnusableImageError(f"it has more than {limit:.0f} megapixels. Make it smaller") from None


def decode(file: bytes, rules: PixelRules = USUAL_RULES, *, as_published: bool = False) -> Image.Image:
    """The published code only converts to RGB, and so ignores rotation and transparency."""
    if as_published:
        return manageable(open_image(file), may_change=True).convert("RGB")
    return Decoded.of(open_image(file), rules).seen(rules)


@dataclass(frozen=True)
class Decoded:
    """An image's stored values, upright."""

    image: Image.Image
    low_bytes: Image.Image | None
    """Of colours with 16 bits, Pillow keeps only the high byte. This has the other."""

    @classmethod
    def of(
        cls, opened: Image.Image, rules: PixelRules = USUAL_RULES, *, may_change: bool = True, memory: float = math.inf
    ) -> Self:
        """Unless it `may_change`, the image is the user's own."""
        if rules.quick_jpeg and may_change and opened.format in ("JPEG", "MPO") and min(opened.size) >= 2 * _QUICK_SIDE:
            opened.draft(None, (_QUICK_SIDE, _QUICK_SIDE))
        layers = (rules.deep_colour and _both_bytes(opened)) or [opened]
        image, *low = (_upright(manageable(each, may_change=may_change, memory=memory)) for each in layers)
        return cls(image, low[0] if low else None)

    @cached_property
    def deep_bands(self) -> list[NDArray[Any]]:
        """The grey values, or the red, green and blue ones. An image of 8 bits has none."""
        if self.low_bytes:
            values = np.asarray(self.image, np.uint16) << 8 | np.asarray(self.low_bytes)
            return [values[..., band] for band in range(3)]
        if self.image.mode.startswith(("I", "F")):
            return [np.asarray(self.image)]
        return []

    @cached_property
    def extent(self) -> Extent | None:
        if not (bands := [*map(_finite, self.deep_bands)]):
            return None
        low, high = min(band.min() for band in bands), max(band.max() for band in bands)
        return Extent(float(low), float(high), is_real=self.image.mode == "F", is_colour=len(bands) > 1)

    @cached_property
    def fourth_band(self) -> str | None:
        """What it seems to be, if there is one: `alpha`, or else `other`, such as infrared, if it is nowhere opaque.

        A drawing in one ink on a clear ground is all in that band, however faint its strokes.
        """
        if self.image.mode != "RGBA":
            return None
        *colours, (least, most) = (band.getextrema() for band in self.image.split())
        is_drawing = least == 0 and all(low == high for low, high in colours)
        return "alpha" if most == _OPAQUE or is_drawing else "other"

    def seen(self, rules: PixelRules) -> Image.Image:
        """Return a copy that has 8 bits a channel, and lies on white where it was transparent."""
        image = self.image
        for extent in rules.scaled([self.extent]):
            bands = [_eight_bits(band, *extent.range_under(rules.pixel_range)) for band in self.deep_bands]
            image = Image.merge(image.mode, [*bands, *image.split()[3:]]) if extent.is_colour else bands[0]
        if image.has_transparency_data and not rules.ignores(self.fourth_band):
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    # Pillow's `exif_transpose` also rewrites the other tags, and so fails on a sound photo with one odd tag.
    with suppress(KeyError, SyntaxError, ValueError, TypeError, OSError, struct.error):
        return image.transpose(_UPRIGHTING[image.getexif()[_TAG.Orientation]])
    return image


def _finite(band: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.nan_to_num(band, posinf=0, neginf=0))


def _eight_bits(band: NDArray[Any], black: float, white: float) -> Image.Image:
    """Pillow's own conversion would clip all above 255 to white."""
    greys = (_finite(band).astype(np.float64) - black) * 255 / (white - black or 1)
    return Image.fromarray(greys.round().clip(0, 255).astype(np.uint8))


def _both_bytes(opened: Image.Image) -> list[Image.Image]:
    """Open a file of 16-bit colours twice more, to be unpacked into its high and its low bytes."""
    if not (isinstance(opened, ImageFile.ImageFile) and opened.tile and opened.fp):
        return []
    layouts = [*map(_wide_layout, opened.tile)]
    if not (layouts[0] or _has_wide_planes(opened)):
        return []
    opened.fp.seek(0)
    file, layers = opened.fp.read(), list[Image.Image]()
    if _has_wide_planes(opened):
        values = np.dstack([_plane(file, opened, band) for band in range(len(opened.mode))])
        return [Image.fromarray(each.astype(np.uint8)) for each in np.divmod(values, 256)]
    for is_low in (False, True):
        layer = Image.open(io.BytesIO(file), formats=_FORMATS)
        layer.seek(opened.tell())
        layer.tile = [_unpacking(*each, is_low=is_low) for each in zip(layer.tile, layouts, strict=True)]
        layers.append(layer)
    return _grey_and_alpha(layers[1]) if layouts[0] == "LA;16B" else layers


def _wide_layout(tile: Any) -> str:
    """Return Pillow's name for the bands and byte order of a part of a file, if they are 16-bit colours."""
    layout, *others = tile.args if isinstance(tile.args, tuple) else (tile.args,)
    if tile.codec_name == "ppm" and (layout, *others) == ("RGB", 65535):
        return "RGB;16B"
    return layout if re.fullmatch(r"(RGB[AX]?|LA);16[BLN]", str(layout)) else ""


def _unpacking(tile: Any, layout: str, *, is_low: bool) -> Any:
    """Told the wrong byte order, Pillow takes the low byte for the high one."""
    if is_low:
        layout = "RGBA" if layout == "LA;16B" else layout[:-1] + _OTHER_BYTE_ORDER[layout[-1]]
    if tile.codec_name == "ppm":
        return tile._replace(codec_name="raw", args=layout)
    return tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)


def _grey_and_alpha(raw: Image.Image) -> list[Image.Image]:
    """Take apart the four bytes of such a pixel."""
    high, low, alpha, _ = manageable(raw, may_change=False).split()
    return [Image.merge("RGBA", [grey, grey, grey, alpha]) for grey in (high, low)]


def _has_wide_planes(image: Image.Image) -> bool:
    """Tell a TIFF that stores its 16-bit colours band by band, as many aerial images do."""
    tags = getattr(image, "tag_v2", {})
    return image.mode in ("RGB", "RGBA") and tags.get(_TAG.PlanarConfiguration) == 2 and 16 in tags[_TAG.BitsPerSample]


def _plane(file: bytes, tiff: Any, band: int) -> NDArray[np.uint16]:
    """Give the file a new directory, which says that one band's strips or tiles are a grey image."""
    tags, order = tiff.tag_v2, "<" if file[:2] == b"II" else ">"
    entries = {tag: [tags[tag]] for tag in _PLANE_TAGS if tag in tags}
    entries |= {_TAG.BitsPerSample: [16], _TAG.PhotometricInterpretation: [1]}
    for tag in (_TAG.StripOffsets, _TAG.StripByteCounts, _TAG.TileOffsets, _TAG.TileByteCounts):
        if tag in tags:
            entries[tag] = np.array_split(tags[tag], tags[_TAG.SamplesPerPixel])[band].tolist()
    lists, directory = b"", struct.pack(f"{order}H", len(entries))
    for tag, values in sorted(entries.items()):
        place = len(file) + len(lists)
        directory += struct.pack(f"{order}HHII", tag, TiffTags.LONG, len(values), place if values[1:] else values[0])
        lists += struct.pack(f"{order}{len(values)}I", *values)
    header = file[:2] + struct.pack(f"{order}HI", 42, len(file) + len(lists))
    grey = open_image(header + file[len(header) :] + lists + directory + bytes(4))
    return np.asarray(manageable(grey, may_change=False), np.uint16)
