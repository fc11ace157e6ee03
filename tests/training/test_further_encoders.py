"""Further frozen encoders: loading them, the heads that read them, and the classifier that has one by default."""

import base64
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas
import pytest
import tiny
import torch
from PIL import Image

import pretune
from pretune.backbone.compute import CPU
from pretune.backbone.encoders import load_encoder, save_encoder
from pretune.backbone.names import PINNED_REVISIONS, hub_place
from pretune.export.classify import classify
from pretune.model.prompt import Prompt

DEFAULT = "vit_small_patch14_dinov2.lvd142m"
PINNED = PINNED_REVISIONS[f"timm/{DEFAULT}"]
CLIPS = [*np.random.default_rng(0).integers(0, 256, (3, 1, 3, 16, 16), np.uint8)]


@pytest.mark.parametrize(
    ("name", "place"),
    [
        (DEFAULT, (f"timm/{DEFAULT}", PINNED)),
        (f"hf-hub:timm/{DEFAULT}@main", (f"timm/{DEFAULT}", "main")),
        ("facebook/dinov2-small", ("facebook/dinov2-small", None)),
        ("ViT-B-32:openai", None),
        ("local-dir:models/a@b", None),
    ],
)
def test_a_name_stands_for_a_repository_and_a_revision(name, place):
    assert hub_place(name) == place


@pytest.mark.parametrize(
    ("write", "is_plain"),
    [
        (tiny.write_timm, True),
        (lambda folder: tiny.write_timm(folder, "test_resnet", 32), False),
        (tiny.write_transformers_encoder, True),
        (lambda folder: tiny.write_transformers_encoder(folder, "ViTForImageClassification"), False),
        (tiny.write_open_clip, True),
    ],
)
def test_each_format_gives_its_librarys_features_and_so_does_a_copy(write, is_plain, tmp_path):
    encoder = load_encoder(write(tmp_path / "model"))
    features = encoder.tower.frozen_frames(CLIPS, CPU)
    assert (features.shape, encoder.tower.takes_int8) == ((3, encoder.width), is_plain)
    torch.testing.assert_close(features, encoder.tower.frames(CLIPS, CPU), atol=1e-4, rtol=1e-4)
    save_encoder(encoder.identity, tmp_path / "copy")
    copy = load_encoder(f"local-dir:{tmp_path / 'copy'}")
    assert copy.identity.fingerprint == encoder.identity.fingerprint
    assert torch.equal(copy.tower.frozen_frames(CLIPS, CPU), features)


def test_an_encoder_that_cannot_be_used_is_refused_with_the_cause(clip_name, images, tmp_path):
    def refusal(**given):
        with pytest.raises(pretune.InputError) as raised:
            pretune.run_training(overrides={"data": images, "backbone": clip_name, "method": "frozen"} | given)
        return str(raised.value)

    assert "there is no folder" in refusal(encoders=f"local-dir:{tmp_path / 'nowhere'}")
    assert "a model's name in timm" in refusal(encoders="two words")
    assert "needs a further encoder" in refusal(head_reads="further")
    name = tiny.write_timm(tmp_path / "model")
    (tmp_path / "model/model.safetensors").rename(tmp_path / "model/pytorch_model.bin")
    assert "it has no model.safetensors" in refusal(encoders=name)


@pytest.fixture(scope="module")
def blind_clip(tmp_path_factory):
    """It gives every image the same feature, so whatever is learned comes from the further encoder."""
    from safetensors.torch import load_file, save_file

    name = tiny.write_open_clip(folder := tmp_path_factory.mktemp("blind"))
    weights = load_file(folder / "open_clip_model.safetensors")
    weights = {key: each * (key != "visual.conv1.weight") for key, each in weights.items()}
    save_file(weights, folder / "open_clip_model.safetensors")
    return name


@pytest.mark.parametrize(
    "head",
    [
        {"head": "kernel"},
        {"head": "kernel", "head_reads": "further"},
        {"head": "gda", "gda_unseen": True},
        {"head": "linear", "linear_penalty": 1e-7},
        {"head": "tip_adapter"},
        {"head": "clap"},
        {"head": "prototypes", "prototype_steps": 5},
        {"method": "coop", "head": "dept", "epochs": 20, "batch_size": 4, "lr": 0.01},
    ],
    ids=str,
)
def test_every_head_learns_from_it_and_unseen_names_are_still_scored_by_the_text(head, blind_clip, images, tmp_path):
    given = {"data": images, "backbone": blind_clip, "method": "frozen", "augment": "none", "encoders": DEFAULT}
    run = pretune.run_training(overrides=given | head, out=tmp_path)
    assert run.test.base > 60  # chance is a third
    assert run.test.new == 33.33
    assert pretune.load_prompt(run.prompt).evaluate(images).test == run.test


def test_a_head_on_the_backbone_alone_neither_needs_it_nor_pays_for_it(blind_clip, images, tmp_path):
    given = {"data": images, "backbone": blind_clip, "method": "frozen", "encoders": DEFAULT}
    alone, both = (
        pretune.run_training(overrides=given | {"head_reads": reads}, out=tmp_path / reads)
        for reads in ("backbone", "all")
    )
    assert (alone.test.base, alone.cost.flops < both.cost.flops) == (33.33, True)
    assert [[*Prompt.load(Path(run.prompt)).encoders] for run in (alone, both)] == [[], [DEFAULT]]


@pytest.fixture(scope="module")
def classifier(clip_name, tmp_path_factory, tracking_uri):
    """Its heads make no mistake."""
    folder = tmp_path_factory.mktemp("classifier")
    data = tiny.write_folders(folder / "data", dict.fromkeys(["cat", "dog", "owl"], 10))
    given = {"data": data, "backbone": clip_name, "image_precision": "int8"}
    result = pretune.run_search("classifier", overrides=given, out=folder / "out", tracking_uri=tracking_uri)
    return folder / "out", result, sorted(data.glob("*/*"))[::7]


def test_the_classifier_has_the_pinned_encoder_and_predicts_alike_from_files_and_from_memory(classifier, tmp_path):
    out, result, files = classifier
    assert (result.best.provenance.revisions, result.best.provenance.image_precision) == ({DEFAULT: PINNED}, "int8")
    prompt = pretune.load_prompt(out)
    for file, answer in zip(files, prompt.predict(files), strict=True):
        assert answer.label == file.parent.name
        assert prompt.predict([Image.open(file)])[0].probabilities == pytest.approx(answer.probabilities, abs=0.01)

    stored = Prompt.load(Path(result.best.prompt))
    other = {DEFAULT: replace(stored.encoders[DEFAULT], fingerprint="other")}
    (tmp_path / "prompt").write_bytes(replace(stored, encoders=other).to_bytes())
    with pytest.raises(pretune.InputError, match="are not those that this prompt was fitted with"):
        pretune.load_prompt(tmp_path / "prompt")


def test_a_search_whose_heads_cannot_be_beaten_ends_says_so_and_can_go_on(
    classifier, cli, in_process, tracking_uri, tmp_path
):
    shutil.copytree(classifier[0], tmp_path / "out")

    def trials():
        status = json.loads(cli("status", "out", "--json").stdout)
        return status["state"], status["runs"]["trial"]["complete"] + status["runs"]["trial"]["pruned"]

    resume = ["search", "--out", "out", "--tracking-uri", tracking_uri]
    assert all("ended early" in cli(*command).stdout for command in (resume, ["status", "out"]))
    assert trials() == ("finished", 5)
    assert "ended early" not in cli(*resume, "--set=end_early=false", "--set=total_steps=2", "--trials=6").stdout
    assert trials() == ("finished", 6)


def test_a_search_that_was_stopped_between_its_heads_still_runs_them_all(classifier, clip_name, tracking_uri, tmp_path):
    given = {
        "data": classifier[0].with_name("data"),
        "backbone": clip_name,
        "encoders": tiny.write_timm(tmp_path / "a"),
    }
    for trials, expected in ((1, 1), (8, 5)):
        result = pretune.run_search(
            "classifier", overrides=given | {"trials": trials}, out=tmp_path / "out", tracking_uri=tracking_uri
        )
        assert len(result.trials) == expected
    (tmp_path / "a").rename(tmp_path / "b")
    with pytest.raises(pretune.InputError, match="that folder is gone"):
        pretune.load_prompt(tmp_path / "out")


def test_its_exports_hold_the_encoder_and_the_onnx_model_states_its_size_and_agreement(
    classifier, cli, tmp_path, monkeypatch
):
    import onnx
    from mlflow import pyfunc

    out, _, files = classifier
    expected = pretune.load_prompt(out).predict(files)
    export = json.loads(cli("export", out, "--out", "export", "--onnx", "--bundle", "--json").stdout)
    model, check = Path(export["onnx"], "model.onnx"), export["onnx_check"]
    assert (check["precision"], check["bytes"]) == ("int8", model.stat().st_size)
    assert (check["same_labels"], check["images"]) == (30, 30)
    assert sum(node.op_type == "MatMulInteger" for node in onnx.load(model).graph.node) == 5 * (1 + 2)
    for answer, own in zip(classify(files, model.parent), expected, strict=True):
        assert answer["probabilities"] == pytest.approx(own.probabilities, abs=0.02)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    served = pyfunc.load_model(export["model"]).predict(
        pandas.DataFrame({"image": [base64.b64encode(files[0].read_bytes()).decode()]})
    )
    assert served[0]["probabilities"] == pytest.approx(expected[0].probabilities, abs=0.01)


def test_its_exported_configuration_repeats_it(classifier, cli, tmp_path):
    export = json.loads(cli("export", classifier[0], "--out", "export", "--json").stdout)
    again = pretune.run_training(export["config"], out=tmp_path / "again")
    torch.testing.assert_close(*(Prompt.load(Path(each)).tensors for each in (again.prompt, export["prompt"])))
