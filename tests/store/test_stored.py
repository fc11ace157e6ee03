"""What earlier releases stored. The folders under `stored/` are never rewritten."""

import base64
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pandas
import pytest
import tiny
import torch
from mlflow import pyfunc
from PIL import Image

import pretune
from pretune.backbone.loading import load_backbone
from pretune.config.request import load_definition
from pretune.decision.plan import owed, what_is_lacking
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.export.driver import export
from pretune.model.prompt import Prompt
from pretune.observer import Observer
from pretune.parts.core.arguments import Towers
from pretune.parts.core.registry import BUILT_IN
from pretune.results import Score
from pretune.search import driver
from pretune.search.resolving import resolve
from pretune.search.sampling import Study
from pretune.search.selecting import check_data, select_all
from pretune.store.folder import SearchFolder, parse_manifest, parse_run
from pretune.store.manifest import draw_key, joined
from pretune.store.run import fitted, label, ranked
from pretune.tracking.store import connect, folder_uri
from pretune.tracking.tracker import SearchTracker
from pretune.training.workers import InProcessExecutor

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def folder(tmp_path):
    return SearchFolder(shutil.copytree(STORED / "search-v1", tmp_path / "moved"))


def test_a_version_1_folder_opens_whole_and_rebuilds_its_study_and_its_mlflow_runs(folder, clip, clip_name):
    (definition, _), runs = resolve("pre", {"backbone": clip_name}, folder.path), folder.runs()
    folder.check_settings(definition, folder.manifest())
    assert [(label(run), run.state, run.epochs) for run in runs] == [
        ("zero-shot", "complete", 0),
        ("zero-shot", "complete", 0),
        ("pre defaults", "complete", 6),
        ("trial 0", "complete", 6),
        *((f"trial {number}", "complete", 6) for number in (1, 2, 3)),
        ("trial 4", "pruned", 2),
        ("trial 5", "pruned", 4),
    ]
    best = ranked(runs)[0]
    assert (best.number, best.result.val, best.result.test) == (
        3,
        Score(base=20.0, new=21.25, h=20.61),
        Score(base=20.0, new=24.0, h=21.82),
    )

    prompt = Prompt.load(folder.prompt_path(best))
    assert (prompt.params, prompt.classes["new"], prompt.resize) == (best.params, list("56789"), "backbone")
    assert (prompt.clean_text, prompt.pixels.pixel_range) == (False, "each")
    assert prompt.backbone.fingerprint == folder.manifest().backbone_fingerprint
    assert prompt.tensors["context"].sum().item() == pytest.approx(0.1776, abs=1e-3)
    assert prompt.scorer(["cat", "dog"], Towers(clip.text, clip.image)).shared_text.shape == (2, 24)

    assert Study(definition.space, definition.settings, runs[3:], [], 6).optuna.best_trial.number == best.number
    store = connect(folder_uri(folder.path))
    tracker = SearchTracker(store, Search.open(folder.path))
    for run in runs:
        tracker.log(run)
    tracker.close(Search.open(folder.path), "FINISHED")
    assert store.client.get_run(tracker.run_id_of(best)).data.metrics["val/h"] == best.result.val.h


def intervals(search):
    return [(each.rival, each.difference, each.low, each.high) for each in search.verdict.comparisons]


def test_a_version_1_confirmed_search_keeps_its_refit_its_verdict_and_its_deep_prompt():
    search = Search.open(STORED / "confirmed-v1")
    assert (what_is_lacking(search), search.settings.select_on, len(search.runs)) == (None, "base_folds", 9)
    assert label(fitted(search.best, search.runs)) == "refit of trial 1"
    assert (label(search.winner), search.winner.result.test.h) == ("qnet defaults, seed 2001", 30.4)
    assert intervals(search)[0] == ("trial 1", -0.88, -100, 100)
    tensors = Prompt.load(search.folder.prompt_path(search.winner)).tensors
    sums = [tensors[name].sum().item() for name in ("context", "deep", "vision", "fusion.layer.1.weight")]
    assert sums == pytest.approx([-0.8485, -0.267, -1.363, 5.8262], abs=1e-3)


@pytest.mark.parametrize(
    "record",
    sorted(STORED.glob("*-v[12]/**/[bt]*/0000/record.json")),
    ids=lambda path: str(path.relative_to(STORED).parent),
)
def test_an_old_run_has_every_parameter_that_applies_and_no_other(record):
    params = parse_run(record.read_bytes(), "").params
    own = {name: value for name, value in params.items() if name not in ("hidden", "gain")}  # a plugin's
    assert BUILT_IN.configure(own).keys() >= own.keys() - {"shared", "residual"}
    assert BUILT_IN.configure(own).keys() <= own.keys()


def test_an_old_run_has_the_values_that_it_was_trained_with_whatever_the_defaults_are_today(monkeypatch):
    monkeypatch.setattr(BUILT_IN.parameters["optimizer"], "default", "adamw")
    monkeypatch.setattr(BUILT_IN.parameters["warm_up_rate"], "default", 0.1)
    search = Search.open(STORED / "confirmed-v1")
    prompt = Prompt.load(search.folder.prompt_path(search.winner))
    assert prompt.params == search.winner.params
    assert (prompt.params["optimizer"], prompt.params["warm_up_rate"], owed(search)) == ("sgd", 1e-5, [])


@pytest.mark.parametrize(("shots", "redrawn"), [(16, ["train", "val"]), ("all", ["val"])])
def test_only_its_settings_tell_what_the_seeds_of_a_version_1_search_drew_anew(shots, redrawn):
    document = json.loads((STORED / "confirmed-v1/search.json").read_text())
    document["latest"]["shots"], document["draws"]["16/1001"] = shots, "other"
    assert parse_manifest(json.dumps(document).encode(), "").redrawn == redrawn


def test_a_version_1_grid_keeps_each_data_sets_results_and_its_probe():
    search = Search.open(STORED / "grid-v1")
    assert (what_is_lacking(search), search.on_all_classes, [*search.winner.datasets]) == (
        None,
        True,
        ["colours", "ten"],
    )
    assert intervals(search)[1] == ("linear probe", -45.83, -56.68, -33.0)
    prompt = Prompt.load(search.folder.prompt_path(search.winner, "colours"))
    assert prompt.tensors["context"].sum().item() == pytest.approx(-0.5126, abs=1e-3)


def test_a_version_2_search_keeps_its_preparation_its_precision_and_what_its_seeds_changed():
    search = Search.open(STORED / "scans-v2")
    assert (label(search.winner), what_is_lacking(search), search.verdict.redrawn) == (
        "trial 0, seed 1001",
        None,
        ["train"],
    )
    assert search.listings["scans"].pixel_range == (0, 4095)
    assert (search.winner.result.provenance.device, search.manifest.provenance.precision) == ("cpu", "float32")
    prompt = Prompt.load(search.folder.prompt_path(search.winner))
    assert (prompt.clean_text, prompt.pixels.pixel_range) == (True, (0, 4095))
    assert prompt.tensors["context"].sum().item() == pytest.approx(0.4536, abs=1e-3)


BUNDLED = f"local-dir:{STORED}/export-v1/model/data/backbone"


def test_a_version_1_export_serves_what_it_served_and_its_configuration_trains(images, tmp_path):
    """The model's copy of pretune is left out, since a process that has imported pretune uses that one."""
    folder = shutil.copytree(STORED / "export-v1", tmp_path / "export")
    (folder / "model/code").mkdir()
    image = base64.b64encode((images / "images/0/0.png").read_bytes()).decode()
    [served] = pyfunc.load_model(str(folder / "model")).predict(pandas.DataFrame({"image": [image]}))
    assert (served["label"], served["trained"]) == ("golden_retriever", True)
    assert [*served["probabilities"].values()] == pytest.approx([0.266, 0.461, 0.013, 0.112, 0.015, 0.133], abs=1e-3)

    run = pretune.run_training(
        folder / "config.yaml", overrides={"data": images, "backbone": BUNDLED}, out=tmp_path / "t"
    )
    assert run.params.items() >= Prompt.load(folder / "prompt.safetensors").params.items()


def test_a_version_2_prompt_keeps_its_head_its_blend_its_descriptions_and_its_networks(images):
    search = Search.open(STORED / "best-v2")
    best = search.best
    assert (best.number, best.result.chosen) == (1, {"blend_trained": 0, "head_strength": 3})
    path = search.folder.prompt_path(best)
    assert [*Prompt.load(path).parts] == ["tcp", "temporal", "blend", "head", "description_weight"]
    assert [*Prompt.load(path).described] == ["cat", "dog"]
    evaluated = pretune.load_prompt(path, backbone=BUNDLED).evaluate(images).test
    assert evaluated == best.result.test == Score(base=94.44, new=44.44, h=60.44, all=61.11)


@pytest.mark.parametrize(
    ("tuning", "river"), [("lora", 0.06098), ("norms", 0.07461), ("mmrl", 0.07977), ("layers", 0.01645)]
)
def test_a_version_2_prompt_keeps_what_it_tuned(tuning, river):
    prompt = pretune.load_prompt(STORED / f"tuned-v2/{tuning}.safetensors", backbone=BUNDLED)
    [prediction] = prompt.predict([Image.new("RGB", (16, 16), "teal")])
    assert prediction.probabilities["river"] == pytest.approx(river, abs=2e-5)


def test_a_version_2_classifier_keeps_its_rounds_its_answers_and_its_calibration(tmp_path):
    search = Search.open(STORED / "classifier-v2")
    assert (search.manifest.round, search.manifest.leaders[0]["head"]) == (2, "kernel")
    [quality] = search.qualities.values()
    assert (quality.fitted_images, quality.cross_validated.balanced) == (18, search.winner.result.balanced.val)
    owl, prompt = tiny.write_picture(tmp_path / "0.png", 2), pretune.load_prompt(search.folder.path, backbone=BUNDLED)
    known, strange = prompt.predict([owl, Image.new("RGB", (16, 16), "teal")])
    assert (known.label, known.unknown, strange.unknown) == ("owl", False, True)
    assert known.confidence == pytest.approx(0.9571, abs=1e-4)


def test_a_version_1_search_with_a_plugin_extends_and_exports(images, tracking_uri, tmp_path):
    out = shutil.copytree(STORED / "plugin-v1", tmp_path / "out")
    definition, _ = resolve(out / "space.yaml", {"data": images, "backbone": BUNDLED, "trials": 4}, out)
    # The images are written anew, and another zlib may pack the same pixels into other bytes.
    manifest, fingerprint = out / "search.json", check_data(definition, Observer()).selection.fingerprint()
    manifest.write_text(manifest.read_text().replace("4a6e19f7bdbe7602", fingerprint))
    before = SearchFolder(out).runs()

    result = driver.search(definition, out, tracking_uri, Observer(), executor=InProcessExecutor(gpu=False))
    assert SearchFolder(out).runs()[:-1] == before
    assert (result.trials[3].error, result.trials[3].params["encoder"]) == (None, "my_gru")
    assert (result.trials[1].params["hidden"], result.trials[1].test.h) == (8, 47.06)
    evaluated = pretune.load_prompt(result.trials[1].prompt, backbone=BUNDLED).evaluate(images).test
    assert replace(evaluated, all=None) == result.trials[1].test
    export(out, Observer())
    assert (out / "export/plugins/my_encoder.py").read_bytes() == (out / "my_encoder.py").read_bytes()


def test_a_version_2_export_serves_what_it_served_and_its_configuration_trains(images, tmp_path):
    folder = shutil.copytree(STORED / "export-v2", tmp_path / "export")
    prompt = pretune.load_prompt(folder / "prompt.safetensors", backbone=BUNDLED)
    [prediction] = prompt.predict([Image.new("RGB", (16, 16), "teal")])
    assert (prediction.label, prediction.confidence) == ("Annual Crop Land", pytest.approx(0.28280, abs=2e-5))
    given = {"data": images, "backbone": BUNDLED}
    run = pretune.run_training(folder / "config.yaml", overrides=given, out=tmp_path / "t")
    assert run.params == Prompt.load(folder / "prompt.safetensors").params


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("name", ["edited-v2", "several-v2"])
def test_a_version_2_search_extends_from_its_folder_alone(name, images, ten, tracking_uri, tmp_path):
    out, data = shutil.copytree(STORED / name, tmp_path / "out"), [images, ten] if name == "several-v2" else [images]
    before = Search.open(out)
    # The images are written anew, and another zlib may pack the same pixels into other bytes.
    text, settings = (out / "search.json").read_text(), replace(before.settings, data=[*map(str, data)])
    drawn = select_all(replace(before.definition, settings=settings), Observer()).values()
    for draw in (*settings.draws, *settings.fresh_draws):
        text = text.replace(before.manifest.draws[draw_key(draw)], joined([each[draw].fingerprint() for each in drawn]))
    (out / "search.json").write_text(text)

    given = {"data": data, "backbone": BUNDLED, "trials": 3}
    result = pretune.run_search(out=out, overrides=given, tracking_uri=tracking_uri)
    after = Search.open(out)
    assert [run for run in after.runs if run.key in {run.key for run in before.runs}] == before.runs
    assert (len(result.trials), len(result.baselines)) == (3, sum(run.role == "baseline" for run in before.current))
    assert (after.manifest.spaces, after.manifest.joint_fingerprints) == (before.manifest.spaces, {})
    assert [*after.manifest.fingerprints] == before.manifest.datasets


@pytest.mark.usefixtures("in_process", "rough_probe")
def test_a_version_1_grid_takes_another_data_set_and_keeps_what_it_had(images, ten, folders, tracking_uri, tmp_path):
    out = shutil.copytree(STORED / "grid-v1", tmp_path / "out")
    before, data = (
        Search.open(out),
        [shutil.copytree(images, tmp_path / "colours"), shutil.copytree(ten, tmp_path / "ten")],
    )
    text, settings = (out / "search.json").read_text(), replace(before.settings, data=[*map(str, data)])
    drawn = select_all(replace(before.definition, settings=settings), Observer()).values()
    for draw in settings.draws:
        text = text.replace(before.manifest.draws[draw_key(draw)], joined([each[draw].fingerprint() for each in drawn]))
    weights = before.manifest.backbone_fingerprint, load_backbone(BUNDLED).identity.fingerprint
    (out / "search.json").write_text(text.replace(*weights))

    result = pretune.run_search(
        out=out, overrides={"data": [*data, folders], "backbone": BUNDLED}, tracking_uri=tracking_uri
    )
    earlier = [run for run in before.runs if run.role == "trial"]
    assert (result.tally.kept, result.tally.new) == (2 * len(earlier), len(earlier))
    assert [run.datasets["ten"].test for run in result.trials] == [run.results["ten"].test for run in earlier]


ODD = STORED / "odd-images"
"""A mirrored copy, 12-bit colours, a stuck pixel and a fourth band in each folder, of which one is `no_label`."""


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "classes", "white", "chances"),
    [
        ("odd-v2", 3, 65535, pytest.approx([0.3335253, 0.3335097, 0.3333372, 0.3333293, 0.3333462], abs=1e-6)),
        ("odd-v3", 2, 4095, pytest.approx([0.89512, 0.89382, 0.91482, 0.89347, 0.84282], abs=1e-4)),
    ],
)
def test_a_search_keeps_its_classes_its_splits_and_its_pixels(
    name, classes, white, chances, tracking_uri, tmp_path, cli
):
    out = shutil.copytree(STORED / name, tmp_path / "out")
    before, prompt = Search.open(out), pretune.load_prompt(out, backbone=BUNDLED)
    [listing] = before.listings.values()
    assert (len(listing.classes), listing.pixel_range) == (classes, (0, white))
    assert [each.probabilities["cat"] for each in prompt.predict(sorted((ODD / "cat").iterdir()))] == chances
    assert sum(each.images for each in prompt.evaluate(ODD).classes) == len(listing.images)

    space = "classifier" if name == "odd-v2" else None
    definition, _ = resolve(space, {"end_early": False, "data": ODD, "backbone": BUNDLED, "trials": 2}, out)
    assert any("near_copies: false" in note for note in definition.notes) == (name == "odd-v2")
    result = driver.search(definition, out, tracking_uri, Observer(), executor=InProcessExecutor(gpu=False))
    after = Search.open(out)
    assert (after.manifest.round, [*after.listings.values()], len(result.trials)) == (1, [listing], 2)
    old, new = (Prompt.load(Path(trial.prompt)) for trial in result.trials)
    assert (new.pixels, new.grouping) == (old.pixels, old.grouping)
    torch.testing.assert_close(new.calibration.examples, old.calibration.examples)

    cli("export", out)
    exported = load_definition(out / "export/config.yaml", {}, searching=False).settings
    assert (exported.pixels, exported.grouping) == (old.pixels, old.grouping)


def test_a_newer_record_is_refused_and_a_damaged_one_is_named(folder):
    file = folder.path / "trials/0000/record.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format 99, from a newer pretune"):
        folder.runs()
    file.write_text("{")
    runs = folder.runs(damaged=(damaged := []).append)
    assert ("trial", 0) not in [run.key for run in runs]
    assert damaged == [file.parent]
