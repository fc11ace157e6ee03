"""Which search a command means: the one that its folder holds, whatever has changed in pretune since."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from watching import Spy

import pretune
from pretune.cluster.jobs import JobSubmission
from pretune.config.layers import SHIPPED, shipped_files
from pretune.config.request import Request, Stored, load_definition
from pretune.config.settings import SETTINGS
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.parts.core.registry import Registry
from pretune.search import driver
from pretune.search.resolving import resolve
from pretune.store.following import with_unstated_basis
from pretune.store.manifest import Manifest

STORED = Path(__file__).parents[1] / "stored"
SIGLIP = "hf-hub:google/siglip-base-patch16-224"
PLUGIN = """
import pathlib
import pretune

with pathlib.Path({log!r}).open("a") as log:
    log.write("ran ")


class Shrink(pretune.Part):
    name = "shrink"

    def loss(self, output, batch):
        return output.logits.square().mean()
"""

DIGITS = {"data": "digits"}
# As 0.1.0 printed them: the end of each default folder, which is a hash of the definition.
FOLDERS = {
    "anchor": "1c5ba5",
    "classifier": "2795c0",
    "deep": "84a6c3",
    "pre": "ebb5f4",
    "eurosat": "6355ce",
    "fusion": "d079f9",
    "methods": "eaec59",
    "tables/common": "f9666e",
    "tables/context-length": "c1f3f8",
    "tables/encoders": "ebbf26",
    "tables/fusion": "9e66ee",
    "tables/init": "e11c1c",
    "tables/main": "7a7832",
    "tables/residual": "eabe9a",
    "tables/sharing": "da3cd4",
    "tables/shots": "8a662a",
    "tables/single-layer": "4aee0d",
    "tables/transfer": "6a1a8b",
    "towers": "9af157",
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small(clip_name, images, in_process, without_onednn):
    return {"data": images, "backbone": clip_name, "trials": 1, "epochs": 2, "views": 1, "concurrency": 1}


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "shrink.py").write_text(PLUGIN.format(log=str(tmp_path / "log")))
    return tmp_path / "shrink.py"


def begin_in_format_1(folder, **changes):
    """Leave there what `pretune search --space encoders` stored in that format."""
    document = json.loads((STORED / "search-v1/search.json").read_text())
    for key, value in ({"backbone": SIGLIP, "epochs": 12, "test_shots": "all"} | changes).items():
        document["identity"][key] = value
        if key in document["latest"]:
            document["latest"][key] = value
    folder.mkdir(parents=True)
    (folder / "search.json").write_text(json.dumps(document))
    return folder


def test_every_shipped_space_is_on_clip_and_keeps_its_default_folder():
    definitions = {
        name: load_definition(name, {}) for name in shipped_files() if name not in ("best", "encoders", "paper")
    }
    assert {each.settings.backbone for each in definitions.values()} == {"ViT-B-16:openai"}
    assert {name: each.default_folder().name[-6:] for name, each in definitions.items()} == FOLDERS


def test_a_classifier_that_was_begun_without_a_further_encoder_is_found_in_its_default_folder(images):
    document = json.loads((STORED / "classifier-v2/search.json").read_text())
    given = {"asha.first_rung": 0.33, "data": str(images), "backbone": "ViT-B-16:openai"}
    for values in (document["identity"], document["latest"]):
        values |= {key: given[key] for key in ("data", "backbone")}
    (folder := Path(f"runs/classifier-{images.name}-ViT-B-16-openai-123456")).mkdir(parents=True)
    (folder / "search.json").write_text(json.dumps(document))
    definition, out = resolve("classifier", given, None)
    assert (out, definition.settings.encoders) == (folder, None)
    for other in ({"seed": 5}, {"kernel_ridge": 1}, {"encoders": "facebook/dinov2-small"}):
        assert resolve("classifier", given | other, None)[1] != folder


def test_the_folder_alone_resumes_and_flags_change_what_it_holds(small, tracking_uri, cli):
    pretune.run_search("anchor", overrides=small | {"confirm": False}, out="out", tracking_uri=tracking_uri)
    began = Search.open(Path("out")).manifest
    again = cli("search", "--out", "out", "--tracking-uri", tracking_uri)
    assert ("already holds every trial" in again.stderr, Search.open(Path("out")).manifest) == (True, began)

    more = pretune.run_search(out="out", overrides={"trials": 2, "lr": 0.01}, tracking_uri=tracking_uri)
    assert [(run.space, run.params["epochs"]) for run in more.trials] == [(1, 2), (2, 2)]
    assert more.trials[1].params["lr"] == 0.01
    assert json.loads(cli("check", "--out", "out", "--json").stdout)["parameters"]["lr"] == 0.01
    assert "shots: was 16, is now 2" in cli("search", "--out", "out", "--set", "shots=2", status=2).stderr


@pytest.mark.parametrize("space", sorted(shipped_files()))
def test_a_stored_definition_resolves_to_itself(space):
    definition = load_definition(space, {})
    stored = Stored(
        Manifest.of(definition, datasets=[], fingerprints={}, backbones={}, provenance=None).definition(), "", []
    )
    again = Request(None, {}).resolved(stored)
    assert (again.settings, again.space, again.name) == (definition.settings, definition.space, definition.name)


def test_a_folder_without_a_search_or_no_folder_at_all_is_refused(cli):
    assert "holds no search to go on with" in cli("search", "--out", "nothing", status=2).stderr
    assert "--space" in cli("search", status=2).stderr
    assert not Path("nothing").exists()


def test_the_stored_copies_stand_in_for_a_plugin_and_descriptions_that_are_gone(small, plugin, tracking_uri, cli):
    Path("about.json").write_text(json.dumps({"cat": ["A small pet."]}))
    given = small | {"plugins": [plugin], "shrink": True, "descriptions": "about.json", "regularizer": "anchor"}
    pretune.run_search("anchor", overrides=given | {"confirm": False}, out="out", tracking_uri=tracking_uri)
    source = plugin.read_text()
    plugin.write_text(source.replace("square", "abs"))
    assert "0 kept, 2 redone, 0 new. The code of the plugin shrink.py" in cli("check", "--out", "out").stderr

    for file in (plugin, Path("about.json"), Path("log")):
        file.unlink()
    cli("status", "out")
    cli("report", "out", "--tracking-uri", tracking_uri)
    assert (pretune.load_search("out").finished, Path("log").exists()) == (True, False)
    done = cli("search", "--out", "out", "--trials", 2, "--tracking-uri", tracking_uri, "--json")
    assert "This runs the plugins of out: shrink.py." in done.stderr
    assert [(run["state"], run["params"]["shrink"]) for run in json.loads(done.stdout)["trials"]] == [
        ("complete", True)
    ] * 2
    cli("export", "out")
    assert Path("out/export/plugins/shrink.py").read_text() == source


@pytest.mark.parametrize("out", [None, Path("old")])
def test_a_plugin_runs_once(plugin, out):
    begin_in_format_1(Path("old"))
    resolve("encoders", {"plugins": [plugin]}, out)
    assert Path("log").read_text() == "ran "


def test_the_defaults_run_again_once_a_plugin_is_switched_on_but_not_while_it_is_off(small, plugin, tracking_uri):
    def baselines(**given):
        definition, spy = load_definition("anchor", small | {"confirm": False} | given), Spy()
        result = driver.search(definition, Path("out"), tracking_uri, spy)
        return spy.started, [(run.number, run.params["shrink"]) for run in result.baselines if "shrink" in run.params]

    baselines()
    assert baselines(plugins=[plugin]) == ([], [(1, False)])
    assert baselines(plugins=[plugin], shrink=True) == (["pre defaults"], [(2, True)])
    assert pretune.load_search("out").finished


@pytest.mark.parametrize("space", ["encoders", "clone/encoders.yaml", "mine.yaml"])
def test_an_earlier_releases_search_keeps_its_definition_in_place_of_todays_shipped_one(space):
    Path("mine.yaml").write_text("extends: encoders\nparameters: {residual: true}")
    shutil.copytree(SHIPPED, "clone")
    old = begin_in_format_1(Path("old"))
    definition, _ = resolve(space, {"trials": 13}, old)
    settings, fixed = definition.settings, definition.space.fixed
    assert (settings.backbone, settings.trials, settings.first_rung, fixed["epochs"]) == (SIGLIP, 13, 0.33, 12)
    assert (settings.clean_text, settings.pixel_range, fixed.get("residual")) == (
        False,
        "each",
        space == "mine.yaml" or None,
    )
    assert "begun by an earlier release" in definition.warnings[0]
    assert resolve(space, {}, Path("new"))[0].space.fixed["epochs"] == 30


def test_a_copy_of_a_shipped_file_that_the_user_has_edited_is_taken_as_it_stands():
    file = shutil.copytree(SHIPPED, Path("clone")) / "pre.yaml"
    file.write_text(file.read_text().replace("epochs: 30", "epochs: 31"))
    definition, _ = resolve(file, {}, begin_in_format_1(Path("old")))
    assert (definition.space.fixed["epochs"], definition.settings.clean_text) == (31, False)


def test_the_same_command_finds_the_default_folder_that_it_had_in_format_1_and_no_other_commands():
    _, today = resolve("encoders", DIGITS, None)
    begin_in_format_1(Path("runs/encoders-digits-siglip-base-patch16-224-000000"), shots=4)
    assert resolve("encoders", DIGITS, None)[1] == today
    old = begin_in_format_1(Path("runs/encoders-digits-siglip-base-patch16-224-2ce42e"))
    assert resolve("encoders", DIGITS | {"trials": 13}, None)[1] == old
    assert resolve("encoders", DIGITS | {"epochs": 5}, None)[1] not in (old, today)
    begin_in_format_1(Path("runs/encoders-digits-siglip-base-patch16-224-111111"), epochs=5)
    with pytest.raises(InputError, match="may mean any of these"):
        resolve("encoders", DIGITS, None)


@pytest.mark.parametrize("space", ["best", "encoders", "paper"])
def test_a_search_of_a_space_that_has_been_shipped_anew_is_found_in_its_default_folder(space, images):
    document = json.loads((STORED / "best-v2/search.json").read_text())
    file, rule = (
        ("paper", {"select_on": "base_folds"}) if space == "paper" else (STORED / f"spaces-v2/{space}.yaml", {})
    )
    then = load_definition(file, {"data": images} | rule)
    stored = {key: value for key, value in then.identity().items() if key in document["latest"] or key not in SETTINGS}
    document |= {"identity": stored, "spaces": None, "datasets": [images.name]}
    document["latest"] |= {"enqueue": then.settings.enqueue} | {
        key: value for key, value in stored.items() if key in document["latest"]
    }
    (folder := Path(f"runs/{space}-{images.name}-ViT-B-16-openai-123456")).mkdir(parents=True)
    (folder / "search.json").write_text(json.dumps(document))
    definition, out = resolve(space, {"data": images}, None)
    assert (out, definition.space) == (folder, then.space)
    assert (definition.settings.portfolio, definition.settings.members) == (None, 1)
    assert definition.settings.select_on == then.settings.select_on
    assert resolve(space, {"data": images, "epochs": 7}, None)[1] != folder


def test_a_storage_gives_the_definition_of_a_folder_that_is_lost():
    begin_in_format_1(Path("kept/lost"))
    for space in ("encoders", None):
        assert resolve(space, {"storage": "kept"}, Path("lost"))[0].settings.backbone == SIGLIP


@pytest.mark.parametrize("space", ["encoders", "classifier", "paper", "tables/main", "methods"])
def test_a_submitted_search_means_on_the_head_what_it_does_here(space, tmp_path):
    given = {"seed": 2, "weight_decay": 0.1}
    JobSubmission.of(load_definition(space, given), None, None, []).runtime_env(tmp_path / "sent")
    for out in (Path("new"), begin_in_format_1(Path("old"))):
        there, here = (resolve(*command, out)[0] for command in ((f"sent/{Path(space).name}.yaml", {}), (space, given)))
        assert (there.settings, there.space) == (here.settings, here.space)


@pytest.mark.parametrize(
    ("space", "given"),
    [
        ("mine.yaml", {"regularizer": "none"}),
        ("encoders", {"method": "zeroshot", "epochs": 3}),
        ("paper", {"views": 8}),
        ("tables/main", {"views": 8, "seeds": [1]}),
    ],
    ids=["idled by a flag", "idled by the method", "views", "grid"],
)
def test_a_command_means_the_same_on_top_of_the_definition_that_it_stored(space, given):
    Path("mine.yaml").write_text("extends: anchor\nparameters: {regularizer_weight: [2, 8]}")
    definition = load_definition(space, given)
    for request in (Request(space, given), Request(None, {})):
        assert request.resolved(Stored(definition, "", [])).identity() == definition.identity()
    with pytest.raises(InputError, match="can never apply"):
        Request(None, {"lora_rank": 4}).resolved(Stored(definition, "", []))


@pytest.mark.usefixtures("rough_probe")
def test_a_classifiers_rounds_go_on_from_the_storage_in_a_folder_that_is_new(small, folders, tracking_uri):
    given = {"data": folders, "backbone": small["backbone"], "storage": "kept", "trials": 2}
    pretune.run_search("classifier", overrides=given, out="a/out", tracking_uri=tracking_uri)
    (folders / "cat/0.png").unlink()
    second = pretune.run_search("classifier", overrides=given | {"trials": 3}, out="b/out", tracking_uri=tracking_uri)
    assert Path("b/out/data/folders.json").read_bytes() == Path("a/out/data/folders.json").read_bytes()
    third = pretune.run_search(overrides={"storage": "kept"}, out="c/out", tracking_uri=tracking_uri)
    assert (second.round, third.round, len(third.trials), third.verdict) == (2, 2, 3, second.verdict)


def test_of_the_runs_of_an_earlier_format_only_those_that_used_changed_code_are_superseded(tmp_path):
    search, file = Search.open(STORED / "plugin-v1"), tmp_path / "my_encoder.py"
    source = (STORED / "plugin-v1/my_encoder.py").read_text()

    def counted(manifest, text):
        file.write_text(text)
        registry = Registry.of_files([file])
        now = replace(manifest, code=registry.digests(), is_code_whole=True)
        now = with_unstated_basis(now, manifest, search.runs, registry)
        return now, {run.params.get("encoder") for run in Search.of(search.folder, now).runs}

    every = {run.params.get("encoder") for run in search.runs}
    resumed, kept = counted(search.manifest, source)
    assert kept == counted(resumed, source + "# a remark")[1] == every > {None}
    for manifest in (search.manifest, resumed):
        assert counted(manifest, source + "SIZE = 2")[1] == {None}
