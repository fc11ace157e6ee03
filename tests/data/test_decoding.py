"""However a picture is stored, the model sees what a person would."""

import io
import json
import struct
import zlib

import cv2
import numpy as np
import pytest
import tiny
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, TiffImagePlugin

from pretune.data.decoding import Decoded, decode, open_image
from pretune.data.inspection import range_of, usual_range
from pretune.data.pixel_range import EACH, PixelRules
from pretune.inference.inputs import open_pictures

RAMP = np.add.outer(np.linspace(0, 100, 24), np.linspace(0, 155, 40)).round().astype("uint8")
GREY = Image.fromarray(RAMP)
COLOUR = Image.fromarray(np.stack([RAMP, RAMP[::-1], RAMP[:, ::-1]], axis=-1))


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def measured(*files):
    every = [Decoded.of(open_image(file)) for file in files]
    return PixelRules(range_of([usual_range(each.deep_bands) for each in every], is_real=every[0].extent.is_real))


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
    assert distance(decode(file, measured(file)), GREY) == 0
    assert distance(decode(file, PixelRules(EACH)), GREY) == 0


TWELVE_BITS = (np.asarray(COLOUR) / 255 * 4095).round().astype("uint16")


def deep_file(values, ending, *options):
    """Pillow writes no 16-bit colours."""
    return cv2.imencode(ending, values[..., [2, 1, 0, 3][: values.shape[-1]]], options)[1].tobytes()


@pytest.mark.parametrize(
    "how", [[".png"], [".ppm"], [".tif"], [".tif", cv2.IMWRITE_TIFF_COMPRESSION, 1]], ids=["PNG", "PPM", "LZW", "raw"]
)
def test_twelve_bit_colour_in_a_sixteen_bit_file_is_not_black(how):
    file = deep_file(TWELVE_BITS, *how)
    assert measured(file).pixel_range == (0, 4095)
    assert distance(decode(file, measured(file)), COLOUR) == 0
    assert distance(Decoded.of(Image.open(io.BytesIO(file)), may_change=False).seen(measured(file)), COLOUR) == 0
    assert np.array_equal(decode(file, PixelRules((0, 4095), deep_colour=False)), Image.open(io.BytesIO(file)))


@pytest.mark.parametrize("kind", ["uint16", "int32", "float32"])
@pytest.mark.parametrize(
    "stuck", [np.s_[3, 4], np.s_[1::5, 1::7], np.s_[:, 9], np.s_[:, 9:11], np.s_[5:8, 5:8]], ids=str
)
def test_stuck_pixels_in_every_image_do_not_move_the_range(kind, stuck):
    values = (RAMP / 255 * 4000).astype(kind)
    clean = measured(saved(Image.fromarray(values), "TIFF"))
    values[stuck] = 65535
    assert measured(*[saved(Image.fromarray(values), "TIFF")] * 9) == clean


def test_a_pixel_just_above_twelve_bits_and_missing_data_do_not_move_the_range():
    values = TWELVE_BITS[..., 0].copy()
    values[3, 4] = 4096
    assert measured(saved(Image.fromarray(values), "TIFF")).pixel_range == (0, 4095)
    for missing in (np.nan, -9999, -3.4e38):
        kelvins = np.pad(290 + RAMP.astype("float32") / 25.5, 6, constant_values=missing)
        assert measured(saved(Image.fromarray(kelvins), "TIFF")).pixel_range == (290, 300)


@pytest.mark.parametrize("compression", [1, 8], ids=["raw", "deflated"])
def test_colours_that_are_stored_band_by_band_keep_both_bytes(compression):
    strips = [TWELVE_BITS[..., band].astype("<u2").tobytes() for band in range(3)]
    strips = strips if compression == 1 else [*map(zlib.compress, strips)]
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update({256: 40, 257: 24, 258: (16, 16, 16), 259: compression, 262: 2, 277: 3, 278: 24, 284: 2})
    tags.update({273: (0, len(strips[0]), len(strips[0] + strips[1])), 279: tuple(map(len, strips))})
    tags.save(file := io.BytesIO())
    assert distance(decode(file.getvalue() + b"".join(strips), PixelRules((0, 4095))), COLOUR) == 0


def test_infrared_that_is_saturated_in_one_image_is_still_no_transparency(tmp_path, look):
    for at in range(12):
        (tmp_path / "ab"[at % 2]).mkdir(exist_ok=True)
        bands = np.random.default_rng(at).integers(0, 99, (16, 16, 4), "uint8")
        bands[0, 0, 3] = 255 * (at == 11)
        Image.fromarray(bands).save(file := tmp_path / "ab"[at % 2] / f"{at}.png")
    assert np.array_equal(decode(file.read_bytes(), look(tmp_path).selection.pixels), bands[..., :3])


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_a_fourth_band_that_is_nowhere_opaque_is_not_transparency(format):
    file = saved(Image.merge("RGBA", [*COLOUR.split(), GREY.point(lambda value: value // 8)]), format)
    assert distance(decode(file), COLOUR) == 0
    assert distance(decode(file, PixelRules(fourth_band="alpha")), Image.new("RGB", GREY.size, "white")) < 10
    faint_ink = Image.merge("RGBA", [*Image.new("RGB", GREY.size).split(), Image.fromarray(RAMP // 2)])
    assert distance(decode(saved(faint_ink, format)), Image.fromarray(255 - RAMP // 2)) == 0


def test_deep_colours_with_a_fourth_band_take_the_same_path():
    for band in (900, 65535):
        file = deep_file(np.dstack([TWELVE_BITS, np.full_like(RAMP, band, "uint16")]), ".png")
        assert distance(decode(file, measured(file)), COLOUR) == 0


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


def test_a_large_jpeg_is_decoded_smaller_unless_it_is_a_benchmarks_or_the_users_own_image():
    photo = saved(Image.radial_gradient("L").resize((3200, 1500)).convert("RGB"), "JPEG")
    quick, whole = decode(photo), decode(photo, PixelRules(quick_jpeg=False))
    assert (quick.size, whole.size) == ((1600, 750), (3200, 1500))
    assert np.abs(np.asarray(quick, float) - np.asarray(whole.reduce(2))).mean() < 1
    assert (
        decode(photo, as_published=True).size
        == Decoded.of(open_image(photo), may_change=False).image.size
        == whole.size
    )
    assert decode(saved(whole.resize((1900, 1400)), "JPEG")).size == (1900, 1400)


@pytest.mark.parametrize("near_copies", [True, False])
def test_a_lossless_copy_of_a_large_test_photo_is_never_trained_on(near_copies, look, tmp_path):
    for split in ("train", "test"):
        tiny.write_folders(tmp_path / split, {"cat": 6, "dog": 6}, split)
    tiny.scene(0, (1500, 1440)).save(photo := tmp_path / "test/cat/photo.jpg")
    Image.open(photo).save(tmp_path / "train/cat/copy.png", compress_level=0)
    selection = look(tmp_path, near_copies=near_copies).selection
    assert not any("copy" in each.example.name for each in (*selection.shots, *selection.val))


def test_faulty_metadata_does_not_break_a_sound_picture():
    sideways, resolution_as_text = struct.pack("<HHII", 0x0112, 3, 1, 6), struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + sideways + resolution_as_text + bytes(4)
    assert distance(decode(saved(COLOUR.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)), COLOUR) < 4
    assert distance(decode(saved(COLOUR, "PNG", exif=b"junk in place of EXIF")), COLOUR) == 0


def faults_of(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    return [picture.fault for picture in open_pictures([str(tmp_path / name) for name in files])]


def test_a_large_colour_profile_or_text_does_not_break_a_png():
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "history " * 300_000, zip=True)
    assert distance(decode(saved(COLOUR, "PNG", icc_profile=bytes(3_000_000), pnginfo=text)), COLOUR) == 0


def test_heic_is_read_upright_under_any_name_or_refused_with_both_remedies(tmp_path, monkeypatch, cli):
    from pillow_heif import from_pillow

    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    sideways = COLOUR.transpose(Image.Transpose.ROTATE_90)
    from_pillow(sideways).save(file := io.BytesIO(), quality=-1, chroma=444, exif=exif.tobytes())
    assert distance(decode(file.getvalue()), COLOUR) < 4
    whole, cut = faults_of(tmp_path, {"photo.jpg": file.getvalue(), "cut.heic": file.getvalue()[:30]})
    assert (whole, cut) == (None, "it is HEIC, but cannot be decoded. Save it as JPEG from the original")

    monkeypatch.setattr("pretune.data.formats.is_readable", lambda: False)
    for name in ("a/1.jpg", "b/2.jpg", "b/3.HEIC"):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_bytes(file.getvalue() + name.encode())
    problems = "\n".join(json.loads(cli("data", "data", "--json", status=2).stdout)["problems"])
    assert "1.jpg: it is HEIC. Run 'pip install pillow-heif', or save it as JPEG" in problems
    assert "HEIC photos are ignored (1), such as b/3.HEIC. Run 'pip install pillow-heif', or save" in problems
    assert "Restore" not in problems


def test_a_vast_image_is_reduced_where_it_fits_and_refused_where_it_does_not(tmp_path, monkeypatch):
    for name, value in (("_WHOLE_PIXELS", 10_000), ("_REDUCED_PIXELS", 1600), ("_MOST_BYTES", 100_000)):
        monkeypatch.setattr(f"pretune.data.formats.{name}", value)
    vast = COLOUR.resize((320, 180))
    for file in (saved(vast, "JPEG", quality=95), saved(vast.convert("P"), "PNG")):
        assert decode(file).size == (53, 30)
    assert distance(decode(saved(vast, "JPEG", quality=95)), vast.resize((53, 30))) < 16
    [fault] = faults_of(tmp_path, {"vast.png": saved(vast, "PNG")})
    assert fault.startswith("at 320 x 180 pixels, it would take")


def test_a_sliver_and_an_image_beyond_any_limit_are_refused_with_their_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 3_000_000)
    sizes = {"wide.png": (2_000_000, 1), "tall.png": (2, 5000), "vast.png": (3000, 3000)}
    wide, tall, vast = faults_of(tmp_path, {name: saved(Image.new("1", size), "PNG") for name, size in sizes.items()})
    assert wide == "at 2,000,000 x 1 pixels, it is over 1,000 times as long as it is wide. Crop it"
    assert (tall[:12], vast) == ("at 2 x 5,000", "it has more than 6 megapixels. Make it smaller")
