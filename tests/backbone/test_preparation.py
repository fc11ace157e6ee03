"""Text and pixels reach a model as they did in its training, and a prompt as they did in the prompt's."""

import base64
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import open_clip
import pytest
import tiny
from PIL import Image

import pretune
from pretune.backbone.compute import CPU
from pretune.backbone.loading import load_backbone
from pretune.config.request import load_definition
from pretune.data.decoding import decode
from pretune.data.inspection import range_of
from pretune.data.pixel_range import EACH, PixelRules
from pretune.errors import InputError
from pretune.export import serving
from pretune.export.backbone import bundle_backbone
from pretune.features.needs import Needs
from pretune.features.reader import Reader, View
from pretune.model.prompt import Prompt
from pretune.observer import Observer
from pretune.search.selecting import check_data

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def as_format_1(prompt, file):
    file.write_bytes(
        replace(Prompt.load(Path(prompt)), clean_text=False, pixels=PixelRules(EACH, False, "alpha")).to_bytes()
    )
    return pretune.load_prompt(file)


def chances(prompt, image, classes=None):
    return [*prompt.predict([image], classes)[0].probabilities.values()]


def test_siglip_2_reads_lower_case_unless_the_prompt_was_trained_on_text_as_typed(images, tmp_path):
    name = tiny.write_transformers_siglip2(tmp_path / "model")
    run = pretune.run_training(overrides={"data": images, "backbone": name, "epochs": 2, "views": 1}, out=tmp_path)
    image, typed, lower = Image.open(images / "images/0/0.png"), ["River", "Sea or Lake"], ["river", "sea or lake"]
    prompt = pretune.load_prompt(run.prompt)
    assert chances(prompt, image, typed) == chances(prompt, image, lower)

    earlier = as_format_1(run.prompt, tmp_path / "earlier.safetensors")
    assert chances(earlier, image, lower) == chances(prompt, image, lower)
    with pytest.warns(UserWarning, match="not trained on text such as 'River'"):
        assert chances(earlier, image, typed) != pytest.approx(chances(prompt, image, lower), abs=1e-4)
    bundle_backbone(load_backbone(name).with_text_as_typed(), typed, tmp_path / "bundle")
    tokenizer = load_backbone(f"local-dir:{tmp_path / 'bundle'}").text.tokenizer
    assert tokenizer.encode("River") == tokenizer.encode("river") != tokenizer.as_typed().encode("River")


def test_clip_in_transformers_format_reads_text_as_openais_tokenizer_does(tmp_path):
    backbone = load_backbone(tiny.write_transformers_clip(tmp_path))
    texts = [
        "Men\u2019s Shoes",
        "rock &amp;amp; roll",
        "caf\u00c3\u00a9",
        "\uff21\uff22  c",
        "\ufb01sh",
        "Boeing 737-800",
    ]
    expected = [tuple(open_clip.SimpleTokenizer().encode(text)) for text in texts]
    assert [*map(backbone.text.tokenizer.encode, texts)] == expected
    assert backbone.with_text_as_typed().text.tokenizer.encode(texts[0]) != expected[0]


def write_deep(path, level, *, hot=None, kind="uint16"):
    pixels = level + np.random.default_rng(list(path.name.encode())).integers(0, 40, (16, 16))
    pixels[0, 0], pixels[8, 8] = hot or level, level
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(kind)).save(path)
    return path


@pytest.fixture
def scans(tmp_path):
    """Twelve bits in sixteen."""
    for split in ("train", "val", "test"):
        for name, level in {"cat": 500, "dog": 1200, "owl": 2000, "river": 3000}.items():
            for index in range(4):
                write_deep(tmp_path / "scans" / split / name / f"{split}{index}.tif", level)
    return tmp_path / "scans"


@pytest.mark.parametrize("split", ["train", "test"])
def test_no_stuck_pixel_no_saturated_image_and_no_seed_moves_the_range(scans, look, split):
    hot = write_deep(scans / split / "owl/hot.tif", 2000, hot=65535)
    write_deep(scans / split / "owl/glare.tif", 60000)
    surveys = [look(scans, shots=1, seed=seed) for seed in range(4)]
    assert {check.selection.pixels.pixel_range for check in surveys} == {(0, 4095)}
    for file in (hot, scans / "val/owl/val0.tif"):
        assert decode(file.read_bytes(), surveys[0].selection.pixels).getpixel((8, 8)) == (125,) * 3
    assert "0 as black to 4095 as white" in surveys[0].notes[-1]
    assert any("are clipped" in warning for warning in look(scans).warnings)


@pytest.mark.parametrize(
    ("extents", "expected"),
    [
        ([(3, 200, False)], (0, 255)),
        ([(3, 200, False), (0, 1024, False)], (0, 4095)),
        ([(-1000, 0, False), (0, 3000, False)], (-1000, 3000)),
        ([(0.25, 0.5, True), (0.5, 2.0, True)], (0.25, 2.0)),
        ([(7.0, 7.0, True)], (7, 8)),
    ],
)
def test_one_range_holds_every_image(extents, expected):
    assert range_of([each[:2] for each in extents], is_real=extents[0][2]) == expected


def test_the_same_pattern_at_another_brightness_is_no_copy_unless_each_image_has_its_own_range(scans, look):
    write_deep(scans / "train/cat/same.tif", 100, kind="float32")
    write_deep(scans / "test/cat/same.tif", 900, kind="float32")
    earlier = check_data(
        load_definition(None, {"data": scans, "near_copies": False, "pixel_range": "each"}), Observer()
    ).selection
    assert (len(look(scans).selection.copies), len(earlier.copies), earlier.pixels.pixel_range) == (0, 1, EACH)


def test_only_deep_images_have_features_and_a_fingerprint_for_each_range(scans, look, clip, tmp_path, monkeypatch):
    monkeypatch.setenv("PRETUNE_CACHE", str(tmp_path / "cache"))
    tiny.write_picture(scans / "test/cat/plain.png")
    views, encoded = [*map(View, look(scans).selection.test)], []
    for scale in (EACH, (0, 4095), (0.0, 4095.0), (0, 65535)):
        totals = [0]
        Reader(clip.encoder, CPU, "backbone", 1, False, PixelRules(scale)).read(
            [views], Needs(features=True), lambda done, _, to=totals: to.append(done)
        )
        encoded.append(totals[-1])
    assert encoded == [17, 16, 0, 16]
    fingerprints = [look(scans, pixel_range=given).selection.fingerprint() for given in (None, [0, 4095], [0, 9000])]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_a_prompt_remembers_the_range_wherever_it_is_used(scans, clip_name, tmp_path, caplog):
    given = {"data": scans, "backbone": clip_name, "epochs": 2, "views": 1, "pixel_range": "[400, 8000]"}
    run = pretune.run_training(overrides=given, out=tmp_path / "run")
    prompt, file = pretune.load_prompt(run.prompt), write_deep(tmp_path / "new.png", 2000)
    seen = np.round((np.asarray(Image.open(file), float) - 400) * 255 / 7600).astype("uint8")
    expected = chances(prompt, Image.fromarray(seen))
    assert chances(prompt, Image.open(file)) == expected
    assert prompt.evaluate(scans).test == run.test

    bright = write_deep(tmp_path / "bright.png", 9000)
    request = {"image": [base64.b64encode(each.read_bytes()).decode() for each in (file, bright)]}
    request["image"][0] = f"data:image/png;base64,{request['image'][0]}"
    served, _ = serving._load_pyfunc(run.prompt, {"backbone": clip_name}).predict(request)
    assert "are clipped" in caplog.text
    assert [*served["probabilities"].values()] == pytest.approx(expected, abs=1e-5)
    with pytest.warns(UserWarning, match="outside the range of 400 as black to 8000 as white"):
        chances(prompt, Image.open(bright))

    with pytest.warns(UserWarning, match="scaled on its own"):
        earlier = chances(as_format_1(run.prompt, tmp_path / "earlier.safetensors"), Image.open(file))
    assert pytest.approx(earlier, abs=1e-6) == chances(prompt, decode(file.read_bytes(), PixelRules((0, 4095))))
    assert pytest.approx(earlier, abs=1e-4) != expected


def test_a_prompt_of_8_bit_images_reads_deeper_ones_alike_and_says_how(scans, folders, clip_name, tmp_path):
    run = pretune.run_training(overrides={"data": folders, "backbone": clip_name, "method": "zeroshot"}, out=tmp_path)
    prompt, file = pretune.load_prompt(run.prompt), shutil.copy(scans / "val/owl/val0.tif", tmp_path)
    with pytest.warns(UserWarning, match="0 as black to 65535 as white"):
        assert chances(prompt, Image.open(file)) == chances(
            prompt, decode(Path(file).read_bytes(), PixelRules((0, 65535)))
        )
    with pytest.warns(UserWarning, match="0 as black to 5000 as white"):
        prompt.evaluate(scans, overrides={"pixel_range": [0, 5000]})


@pytest.mark.parametrize("typed", ["4095", "[4095]", "[9, 1]", "[5, 5]", "[0, 1, 2]", "0-4095", "{low: 0, high: 9}"])
def test_a_range_is_two_rising_numbers(typed):
    with pytest.raises(InputError, match=r"pixel_range: .*such as \[0, 4095\]"):
        load_definition(None, {"pixel_range": typed})
