"""Predicting at scale, and away from pretune: streams, files by path, a read-only cache, and ONNX."""

import csv
import io
import json
import shutil
import sqlite3
import subprocess
import sys
import venv
from functools import partial
from importlib import metadata
from pathlib import Path

import cv2
import numpy as np
import pytest
import tiny
from PIL import ExifTags, Image
from test_video import write_video

import pretune
from pretune.backbone.image_tower import Preprocess
from pretune.errors import InputError
from pretune.export import classify
from pretune.export.onnx_model import OnnxModel, check_exportable
from pretune.inference import inputs
from pretune.inference.classifier import Classifier
from pretune.inference.predictions import PredictOptions
from pretune.model.prompt import Prompt
from pretune.observer import Observer
from pretune.parts.core.registry import BUILT_IN

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def run(clip_name, images, tmp_path_factory):
    overrides = {"method": "zeroshot", "data": images, "backbone": clip_name}
    return pretune.run_training(overrides=overrides, out=tmp_path_factory.mktemp("run")).prompt


@pytest.fixture
def many(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "_OPENED_FIRST", 40)
    return [tiny.write_picture(tmp_path / f"many/{at:03}.png", at % 3) for at in range(100)]


@pytest.mark.parametrize("form", ["--csv", "--jsonl"])
def test_rows_are_out_before_later_files_are_opened(run, many, cli, monkeypatch, form):
    printed, opener = [], inputs.open_pictures

    def watched(paths):
        printed.append(sys.stdout.getvalue().count("many/"))
        return opener(paths)

    monkeypatch.setattr(inputs, "open_pictures", watched)
    assert cli("predict", run, "many", form).stdout.count("many/") == 100
    assert printed == [0, 0, 32, 64, 96]


def test_all_forms_agree_and_top_keeps_the_likeliest(run, many, cli):
    whole = json.loads(cli("predict", run, "many", "--json").stdout)
    assert [*map(json.loads, cli("predict", run, "many", "--jsonl").stdout.splitlines())] == whole
    assert {(each["unknown"], each["confidence"] - max(each["probabilities"].values())) for each in whole} == {
        (None, 0)
    }
    likeliest = [sorted(each["probabilities"].items(), key=lambda item: -item[1])[:2] for each in whole]
    two = json.loads(cli("predict", run, "many", "--json", "--top", 2).stdout)
    assert [[*each["probabilities"].items()] for each in two] == likeliest
    header, first, *_ = csv.reader(io.StringIO(cli("predict", run, "many", "--csv", "--top", 2).stdout))
    assert header == ["image", "label", "trained", "label_1", "p_1", "label_2", "p_2", "confidence", "unknown"]
    assert first[3:7] == [text for name, probability in likeliest[0] for text in (name, f"{probability:.6f}")]
    assert cli("predict", run, many[0], "--top", 99).stdout.count("%") == len(tiny.CLASSES)
    assert "Give 1 or more" in cli("predict", run, "many", "--top", 0, status=2).stderr
    assert "--space classifier" in cli("predict", run, "many", "--false-alarms", 0.1, status=2).stderr


def test_a_late_broken_file_costs_no_other_row_and_an_early_one_is_named_at_once(run, many, cli):
    many[70].write_bytes(b"")
    late = cli("predict", run, "many", "--jsonl", status=2)
    assert (len(late.stdout.splitlines()), "070.png: an empty file" in late.stderr) == (99, True)
    many[1].write_bytes(b"")
    early = cli("predict", run, "many", "--jsonl", status=2)
    assert (early.stdout, early.stderr.count("an empty file")) == ("", 2)
    assert len(json.loads(cli("predict", run, "many", "--json", "--skip-broken").stdout)) == 98


def test_it_reads_a_cache_that_it_cannot_write_and_does_without_one(run, many, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("PRETUNE_CACHE", str(tmp_path / "cache"))
    first = cli("predict", run, *many[:32], "--jsonl").stdout
    connect = sqlite3.connect
    with monkeypatch.context() as read_only:  # permissions do not bind root
        read_only.setattr(sqlite3, "connect", lambda path, **more: connect(f"file:{path}?mode=ro", uri=True, **more))
        expected = cli("predict", run, "many", "--jsonl").stdout
        read_only.setattr("pretune.features.images.ImageTowers.encoded", None)
        assert cli("predict", run, *many[:32], "--jsonl").stdout == first
    monkeypatch.setenv("PRETUNE_CACHE", str(many[0] / "below a file"))
    assert cli("predict", run, "many", "--jsonl").stdout == expected


def test_python_takes_paths_videos_and_open_images_in_any_order(run, many, cli, tmp_path):
    video = write_video(tmp_path / "clip.mp4", np.random.default_rng(0).uniform(0, 255, (9, 16, 32, 3)))
    expected = json.loads(cli("predict", run, many[0], many[1], video, many[2], "--json").stdout)
    prompt = pretune.load_prompt(run)
    found = prompt.predict([str(many[0]), Image.open(many[1]), video, many[2], many[2]])
    assert [each.probabilities for each in found] == [
        pytest.approx(each["probabilities"], abs=1e-5) for each in (*expected, expected[-1])
    ]
    with pytest.raises(InputError, match="is a folder"):
        prompt.predict([tmp_path])


@pytest.mark.parametrize("fit", ["crop", "pad", "squash"])
def test_the_exported_script_fits_pictures_as_pretune_does(fit):
    generator = np.random.default_rng(0)
    for width, height in [(16, 16), (16, 21), (300, 1), *generator.integers(1, 90, (60, 2))]:
        image = Image.fromarray(generator.integers(0, 256, (height, width, 3), np.uint8))
        theirs = classify.fitted(image, {"size": [16, 16], "fit": fit, "interpolation": "bicubic"})
        assert np.array_equal(theirs, Preprocess((16, 16), fit, "bicubic", (), ())(image).transpose(1, 2, 0))


@pytest.fixture
def odd_files(images, tmp_path):
    picture = Image.open(images / "images/1/0.png")
    for orientation in range(2, 9):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        picture.save(tmp_path / f"{orientation}.jpg", exif=exif)
    picture.convert("L").save(tmp_path / "grey.png")
    picture.save(tmp_path / "junk.png", exif=b"junk in place of EXIF")
    Image.fromarray(np.asarray(picture.convert("L"), "uint16") * 257).save(tmp_path / "deep grey.png")
    cv2.imwrite(tmp_path / "deep colour.png", np.asarray(picture, "uint16") * 200)
    picture.putalpha(90)
    picture.save(tmp_path / "four bands.png")
    picture.putpixel((0, 0), (0, 0, 0, 255))
    picture.save(tmp_path / "clear.png")
    return [images / "images/0/0.png", *tmp_path.glob("*.jpg"), *tmp_path.glob("*.png")]


def python_with_only(folder, *packages):
    """Return the interpreter of a fresh environment, into which these installed packages alone are linked."""
    venv.create(folder)
    [site] = folder.glob("lib/*/site-packages")
    for package in packages:
        installed = metadata.distribution(package)
        for top in {file.parts[0] for file in installed.files} - {".."}:
            (site / top).symlink_to(installed.locate_file(top))
    return folder / "bin/python"


def test_a_classifier_runs_as_onnx_without_torch(
    in_process, rough_probe, clip_name, images, tracking_uri, odd_files, cli, tmp_path
):
    overrides = {"data": images, "backbone": clip_name, "trials": 1}
    pretune.run_search("classifier", overrides=overrides, out=tmp_path / "out", tracking_uri=tracking_uri)
    folder = Path(json.loads(cli("export", "out", "--onnx", "--false-alarms", 0.1, "--json").stdout)["onnx"])
    assert sorted(file.name for file in folder.iterdir()) == ["classify.py", "model.json", "model.onnx"]
    expected = json.loads(cli("predict", "out", *odd_files, "--json", "--false-alarms", 0.1).stdout)
    assert {each["unknown"] for each in expected} == {True, False}

    python, output = (
        python_with_only(tmp_path / "env", "onnxruntime", "numpy", "pillow"),
        partial(subprocess.run, capture_output=True),
    )
    assert b"No module named 'torch'" in output([python, "-I", "-c", "import torch"]).stderr
    printed = output([python, "-I", folder / "classify.py", *odd_files], check=True).stdout
    assert [*map(json.loads, printed.splitlines())] == [
        {key: each[key] for key in ("image", "label", "unknown")}
        | {key: pytest.approx(each[key], abs=1e-3) for key in ("probabilities", "confidence")}
        for each in expected
    ]
    assert "needs --onnx" in cli("export", "out", "--false-alarms", 0.1, status=2).stderr


@pytest.mark.parametrize(
    ("source", "given"),
    [
        ("deep_clip", {"method": "maple", "depth": 2, "head": "gda", "gda_unseen": True, "blend": True}),
        ("deep_siglip", {"method": "mmrl", "tuning_from": 2, "head": "tip_adapter"}),
    ],
)
def test_prompts_heads_and_tuned_towers_are_folded_in(request, make_trainer, odd_files, tmp_path, source, given):
    backbone = request.getfixturevalue(source)
    trainer = make_trainer(backbone, **given)
    while not trainer.finished:
        trainer.advance()
    prompt = trainer.prompt()
    OnnxModel(prompt, backbone, {}, BUILT_IN, 0.05, None).write(tmp_path / "onnx", [])
    expected = Classifier(prompt, None, Observer()).predict_images(
        map(Image.open, odd_files), PredictOptions(prompt.names)
    )
    assert [(each["probabilities"], each["unknown"]) for each in classify.classify(odd_files, tmp_path / "onnx")] == [
        (pytest.approx(each.probabilities, abs=1e-3), None) for each in expected
    ]


@pytest.mark.parametrize(("method", "reason"), [("cocoop", r"fusion \(add\) runs the text tower"), ("xclip", "video")])
def test_what_cannot_be_folded_in_is_refused_with_the_reason(run, method, reason):
    prompt = Prompt.load(Path(run)).with_member(params=BUILT_IN.configure({"method": method}))
    with pytest.raises(InputError, match=reason):
        check_exportable(prompt, BUILT_IN)


def test_a_second_start_needs_no_library_until_a_name_or_the_weights_are_new(
    clip_name, images, cli, tmp_path, monkeypatch
):
    model = shutil.copytree(clip_name.removeprefix("local-dir:"), tmp_path / "model")
    monkeypatch.setenv("PRETUNE_CACHE", str(tmp_path / "cache"))
    cli("train", "--data", images, "--backbone", f"local-dir:{model}", "--set", "epochs=2", "--out", "run")
    picture = Image.open(images / "images/0/0.png")
    prompt = Prompt.load(tmp_path / "run/prompt.safetensors")
    [expected] = Classifier(prompt, None, Observer()).predict_images([picture], PredictOptions(prompt.names))

    def loads(*flags):
        printed = cli("predict", "run", picture.filename, "--json", *flags)
        assert flags or json.loads(printed.stdout)[0]["probabilities"] == pytest.approx(
            expected.probabilities, abs=1e-5
        )
        return "Loading" in printed.stderr

    assert [loads(), loads(), loads("--classes=yak,emu"), loads("--classes=yak,emu")] == [True, False, True, False]
    [copy] = tmp_path.glob("cache/towers-*/*.safetensors")
    copy.write_bytes(copy.read_bytes()[:1000])
    assert [loads(), loads()] == [True, False]
    assert "ready to load" in cli("cache").stdout
    tiny.write_open_clip(model, seed=5, quick_gelu=True)
    assert "means nothing to" in cli("predict", "run", picture.filename, status=2).stderr
