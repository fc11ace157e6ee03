"""An exported configuration repeats its run, and results in different precisions never meet without a word."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image
from watching import Spy

import pretune
from pretune.backbone.names import Precisions
from pretune.config.request import load_definition
from pretune.decision.search import Search
from pretune.decision.wording import stamp
from pretune.export.driver import export
from pretune.model.prompt import Prompt
from pretune.search import driver
from pretune.training.workers import InProcessExecutor

pytestmark = pytest.mark.usefixtures("without_onednn", "rough_probe")


@pytest.fixture(scope="module")
def search(clip_name, images, tracking_uri, tmp_path_factory):
    small = {"data": images, "backbone": clip_name, "shots": 3, "val_shots": 2, "test_shots": 2, "trials": 1}

    def search(**given):
        definition, out = (
            load_definition(None, small | {"epochs": 2, "views": 2} | given),
            tmp_path_factory.mktemp("search"),
        )
        driver.search(definition, out, tracking_uri, Spy(), executor=InProcessExecutor(gpu=False))
        return out

    return search


@pytest.fixture(scope="module")
def half(search):
    return search(precision="bfloat16", lr=[0.01, 0.02])


@pytest.mark.parametrize(
    ("role", "given"),
    [
        ("refit", {"select_on": "base_folds", "base_classes": "[cat, dog, river, sea or lake]", "blend": True}),
        ("trial", {"select_on": "cross_validation", "method": "coop", "head": "prototypes"}),
        ("trial", {"epochs": [2, 4], "enqueue": [{"epochs": 2}], "total_steps": 6, "views": 4}),
    ],
    ids=["refit", "classifier", "beside longer trials"],
)
def test_the_configuration_gives_the_exported_prompt_again(search, role, given, tmp_path):
    out = search(lr=[0.01, 0.02], **given)
    winner, exported = Search.open(out).winner, export(out, Spy())
    assert (winner.role, winner.seed == winner.draw, exported.repeats) == (role, False, True)
    run = pretune.run_training(exported.config, out=tmp_path)
    again, prompt = Prompt.load(Path(run.prompt)), Prompt.load(Path(exported.prompt))
    torch.testing.assert_close(again.tensors, prompt.tensors, rtol=0, atol=0)
    assert (again.params, run.seed, run.test) == (prompt.params, winner.seed, winner.result.test)


def test_a_trial_that_shared_its_passes_repeats_up_to_rounding_and_says_so(search, tmp_path):
    exported = export(search(lr=[0.01, 0.02], trials=2, concurrency=2), Spy())
    assert (exported.repeats, "up to rounding" in Path(exported.config).read_text()) == (False, True)
    again = Prompt.load(Path(pretune.run_training(exported.config, out=tmp_path).prompt))
    torch.testing.assert_close(again.tensors, Prompt.load(Path(exported.prompt)).tensors, rtol=0, atol=1e-5)


def test_a_search_sets_a_training_seed_aside():
    definition = load_definition(None, {"training_seed": 0})
    assert definition.notes == ["training_seed is ignored: a search gives each of its runs a seed."]
    assert definition.default_folder() == load_definition(None, {}).default_folder()
    assert load_definition(None, {"training_seed": 0}, searching=False).settings.seed_to_train_with == 0


def test_the_configuration_has_the_precision_that_the_machine_chose(half, tmp_path):
    out = shutil.copytree(half, tmp_path / "out")
    manifest = json.loads((out / "search.json").read_text())
    manifest["settings"]["precision"] = None
    (out / "search.json").write_text(json.dumps(manifest))
    assert load_definition(export(out, Spy()).config, {}, searching=False).settings.precision == "bfloat16"


def test_a_prompt_that_runs_in_another_precision_says_so(half, images, cli, tmp_path):
    remark = "trained and scored in bfloat16, and runs here in float32"
    winner = Search.open(half).folder.prompt_path(Search.open(half).winner)
    alone = shutil.copy(winner, tmp_path / "alone.safetensors")
    assert remark in cli("predict", alone, images / "images/0/0.png").stderr
    assert remark in cli("evaluate", alone, "--data", images).stderr

    older = shutil.copytree(winner.parent, tmp_path / "older")
    (older / winner.name).write_bytes(replace(Prompt.load(winner), precisions=Precisions()).to_bytes())
    with pytest.warns(UserWarning, match=remark):
        pretune.load_prompt(older).predict([Image.new("RGB", (4, 4))])


def test_results_in_different_precisions_are_compared_with_a_remark(half, search, images, cli, tmp_path):
    full = Search.open(search(lr=[0.01, 0.02]))
    alone = shutil.copy(full.folder.prompt_path(full.winner), tmp_path / "alone.safetensors")

    def remarks(*arguments):
        return " ".join(json.loads(cli("compare", *arguments, "--json").stdout)["remarks"])

    assert f"{half} in bfloat16, and {full.folder.path} in float32" in remarks(half, full.folder.path)
    assert f"{half} in bfloat16, and {alone} in float32" in remarks(half, alone, "--data", images)
    assert "precision" not in remarks(full.folder.path, alone, "--data", images) + " ".join(stamp(full))

    mixed = replace(full, runs=[*full.runs[:-1], Search.open(half).runs[-1]])
    assert "Its runs are in different precisions, bfloat16 and float32, and so do not compare exactly." in stamp(mixed)
