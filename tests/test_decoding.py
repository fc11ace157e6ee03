"""However a picture is stored, the model sees what a person would."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from pretune.data.decoding import decode, extent_of, open_image
from pretune.data.pixel_range import EACH, range_of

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
        (RAMP.astype("<u2") * 257, "PPM"),
        ((RAMP / 255 * 4095).round().astype("<u2"), "TIFF"),
        (RAMP.astype("int32") * 9 - 1000, "TIFF"),
        (RAMP.astype("float32") / 255, "TIFF"),
    ],
    ids=["16-bit PNG", "16-bit TIFF", "big-endian", "16-bit PGM", "12 bits in 16", "signed", "float"],
)
def test_deep_pixels_are_scaled_and_not_clipped(pixels, format):
    file = saved(Image.fromarray(pixels), format)
    assert distance(decode(file, range_of([extent_of(open_image(file))])), GREY) == 0
    assert distance(decode(file, EACH), GREY) == 0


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


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_undone_as_pillow_does(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(COLOUR, "PNG", exif=exif)
    assert distance(decode(file), ImageOps.exif_transpose(Image.open(io.BytesIO(file)))) == 0


def test_faulty_metadata_does_not_break_a_sound_picture():
    sideways, resolution_as_text = struct.pack("<HHII", 0x0112, 3, 1, 6), struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + sideways + resolution_as_text + bytes(4)
    assert distance(decode(saved(COLOUR.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)), COLOUR) < 4
    assert distance(decode(saved(COLOUR, "PNG", exif=b"junk in place of EXIF")), COLOUR) == 0
