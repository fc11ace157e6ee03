"""The image tower in int8, and when a search takes it."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from torch.nn import functional

import pretune
from pretune.backbone import int8
from pretune.backbone.compute import CPU, Compute
from pretune.backbone.int8 import Int8Transformer, int8_works
from pretune.decision.search import Search

INT8 = Compute(image_precision="int8")
CLIPS = [np.asarray(tiny.scene(seed, (16, 16))).transpose(2, 0, 1)[None] for seed in range(6)]
needs_kernels = pytest.mark.skipif(not int8_works(), reason="needs an x86 processor with AVX2")


def cosines(first, second):
    return functional.cosine_similarity(first, second, dim=1)


@pytest.mark.parametrize("model", ["deep_clip", "deep_siglip"])
def test_features_stay_close_and_depend_neither_on_the_batch_nor_on_the_kernels(model, request, monkeypatch):
    tower = request.getfixturevalue(model).image
    exact, rounded = (tower.frozen_frames(CLIPS, compute) for compute in (CPU, INT8))
    assert (cosines(exact, rounded).min() > 0.998, torch.equal(exact, rounded)) == (True, False)
    assert cosines(tower.frozen_frames(CLIPS[:1], INT8), rounded[:1]) > 0.9999
    monkeypatch.setattr(int8, "int8_works", lambda: False)
    assert cosines(tower.frozen_frames(CLIPS, INT8), rounded).min() > 0.9995


def test_the_rotation_keeps_lengths_and_means_and_spreads_a_huge_channel():
    for width in (48, 49, 768):
        rotation = int8._rotated(torch.eye(width))
        torch.testing.assert_close(rotation @ rotation.T, torch.eye(width), atol=1e-5, rtol=0)
        torch.testing.assert_close(rotation.sum(dim=0), torch.ones(width), atol=1e-4, rtol=0)
        assert rotation.abs().max() * width**0.5 < 5


def test_no_pair_of_weights_can_overflow_a_processor_without_vnni(deep_clip):
    weights = Int8Transformer.of(deep_clip.image.transformer(CPU)).weights.values()
    pairs = [each.int().unflatten(1, (-1, 2)).sum(dim=2) for each in weights if each.dtype == torch.int8]
    assert (len(pairs), max(255 * int(each.abs().max()) for each in pairs) < 2**15) == (15, True)


@needs_kernels
def test_the_kernels_of_avx2_are_exact_too():
    check = "from pretune.backbone.int8 import int8_works; assert int8_works()"
    subprocess.run([sys.executable, "-c", check], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)


def test_a_tower_that_it_would_spoil_does_not_take_it(deep_clip, monkeypatch):
    assert replace(deep_clip.image).takes_int8
    monkeypatch.setattr(int8, "_LARGEST_WEIGHT", 1)
    spoilt = replace(deep_clip.image)
    assert (spoilt.takes_int8, spoilt.precision_under(INT8)) == (False, "float32")


@pytest.fixture
def as_if_wide(monkeypatch):
    monkeypatch.setattr("pretune.backbone.image_tower._INT8_WIDTH", 0)


@needs_kernels
@pytest.mark.parametrize(
    ("given", "precision"),
    [
        ({}, "int8"),
        ({"protocol": "paper"}, "float32"),
        ({"precision": "float32"}, "float32"),
        ({"image_precision": "bfloat16"}, "bfloat16"),
    ],
)
def test_it_is_the_default_and_the_cache_and_the_result_name_it(
    given, precision, as_if_wide, clip_name, images, tmp_path, monkeypatch
):
    monkeypatch.setenv("PRETUNE_CACHE", str(tmp_path / "cache"))
    run = pretune.run_training(
        overrides={"data": images, "backbone": clip_name, "method": "zeroshot"} | given, out=tmp_path / "run"
    )
    assert (run.provenance.precision, run.provenance.image_precision) == ("float32", precision)
    assert {path.stem.split("-")[3] for path in (tmp_path / "cache").glob("features-*.sqlite")} == {precision}


@needs_kernels
@pytest.mark.parametrize(("first", "later", "precision"), [(0, 999, "int8"), (999, 0, "float32")])
def test_a_resumed_search_keeps_what_it_began_with(
    first, later, precision, clip_name, images, in_process, tracking_uri, tmp_path, monkeypatch
):
    given = {"data": images, "backbone": clip_name, "epochs": 1, "views": 1, "confirm": False}
    for trials, width in enumerate([first, later], 1):
        monkeypatch.setattr("pretune.backbone.image_tower._INT8_WIDTH", width)
        pretune.run_search("anchor", overrides=given | {"trials": trials}, out=tmp_path, tracking_uri=tracking_uri)
    runs = Search.open(tmp_path).runs
    assert sum(run.role == "trial" for run in runs) == 2
    assert {run.result.provenance.image_precision for run in runs} == {precision}


def test_it_is_refused_for_a_backbone_that_is_no_plain_transformer(images, tmp_path):
    resnet = tiny.write_open_clip(tmp_path, vision={"layers": [1, 1, 1, 1], "width": 8, "image_size": 32})
    with pytest.raises(pretune.InputError, match="int8 needs a plain Vision Transformer"):
        pretune.run_training(overrides={"data": images, "backbone": resnet, "image_precision": "int8"})
