"""However a picture is stored, the model sees what a person would."""

import io

import numpy as np
import pytest
from PIL import Image

from pretune.data.decoding import decode

RAMP = np.add.outer(np.linspace(0, 100, 24), np.linspace(0, 155, 40)).round().astype("uint8")
GREY = Image.fromarray(RAMP)
COLOUR = Image.fromarray(np.stack([RAMP, RAMP[::-1], RAMP[:, ::-1]], axis=-1))


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def distance(image, expected):
    assert (image.mode, image.size) == ("RGB", expected.size)
    return np.abs(np.asarray(image, float) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        *(("RGB", format) for format in ("JPEG", "PNG", "WEBP", "BMP", "TIFF")),
        *(("L", format) for format in ("JPEG", "PNG", "BMP", "TIFF")),
        *(("CMYK", format) for format in ("JPEG", "TIFF")),
        *(("RGBA", format) for format in ("PNG", "WEBP", "TIFF")),
        *(("P", format) for format in ("PNG", "GIF", "BMP")),
        ("LA", "PNG"),
    ],
)
def test_every_format_and_mode(mode, format):
    original = GREY if mode.startswith("L") else COLOUR
    stored = original.quantize() if mode == "P" else original.convert(mode)
    assert distance(decode(saved(stored, format)), original) < 4


@pytest.mark.parametrize(
    ("pixels", "format"),
    [
        (RAMP.astype("<u2") * 257, "PNG"),
        (RAMP.astype("<u2") * 257, "TIFF"),
        ((RAMP.astype("<u2") * 257).astype(">u2"), "TIFF"),
        (RAMP.astype("int32") * 9 - 1000, "TIFF"),
        (RAMP.astype("float32") / 255, "TIFF"),
    ],
    ids=["16-bit PNG", "16-bit TIFF", "big-endian", "signed", "float"],
)
def test_deep_pixels_are_scaled_and_not_clipped(pixels, format):
    assert distance(decode(saved(Image.fromarray(pixels), format)), GREY) == 0


def test_what_is_transparent_is_white():
    ink = Image.merge("RGBA", [*Image.new("RGB", GREY.size).split(), GREY])
    assert distance(decode(saved(ink, "PNG")), Image.fromarray(255 - RAMP)) == 0
    assert decode(saved(GREY.convert("P"), "PNG", transparency=0)).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_phone_photo_is_turned_upright(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = saved(COLOUR.transpose(Image.Transpose.ROTATE_90), format, exif=exif)
    assert distance(decode(file), COLOUR) < 4
    if format == "JPEG":
        assert decode(file, as_published=True).size == COLOUR.size[::-1]
