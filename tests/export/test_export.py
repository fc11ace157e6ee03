"""Exports of search folders that hold real trainings, and a real `mlflow models serve` on one of them."""

import base64
import json
import os
import shutil
import socket
import sys
import time
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import grimp
import huggingface_hub
import open_clip
import psutil
import pytest
import requests
import tiny
import torch
from PIL import ExifTags, Image
from typer.testing import CliRunner

import pretune
from pretune.backbone.loading import load_backbone
from pretune.cli import app
from pretune.config.request import load_definition
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.export import backbone, driver
from pretune.model.prompt import Prompt
from pretune.observer import Observer
from pretune.parts.core.registry import BUILT_IN
from pretune.search.preparation import Inputs
from pretune.store.folder import SearchFolder
from pretune.store.run import Run
from pretune.tracking.store import MLFLOW_ENVIRONMENT
from pretune.training.group import TrainerGroup

SMALL = {"shots": 3, "val_shots": 2, "test_shots": 2, "views": 2, "epochs": 2, "lr": 0.02, "trials": 1}
PLUGIN = """import pretune
from torch import nn
pretune.register_encoder("mine", lambda width, bias: nn.Linear(width, width, bias), {"bias": True})
"""


def write_search(path, **overrides):
    """One trial, or a grid's cells, and any confirmation of it."""
    definition, folder = load_definition(None, SMALL | overrides), SearchFolder(path)
    whole = Inputs(definition, Observer())
    inputs, settings = whole.first, definition.settings
    params, grid = inputs.fill(definition.registry.configure(definition.space.fixed)), settings.sampler == "grid"
    folder.save_manifest(
        replace(whole.manifest(), planned=len(settings.draws), baselines=[], defaults=[]), inputs.listings
    )
    for role, draws in (("trial", settings.draws), ("confirmation", settings.fresh_draws)):
        for number, draw in enumerate(draws):
            sampled = role == "trial" and not grid
            run = Run(role, number, params, 77 if sampled else draw.seed, shots=draw.shots, draw=draw.seed)
            run = replace(
                run, proposer="random" if sampled else None, sources=[] if role == "trial" else [("trial", 0)]
            )
            group = TrainerGroup(
                params, inputs.tasks([draw])[draw], inputs.backbone.text, run.seed, definition.registry
            )
            while not (run.curve and group.finished):
                run.curve.append(group.advance())
            run.end("complete", results := group.results())
            folder.save(run, results)
    return path


def export(folder, **options):
    return driver.export(folder, Observer(), **options)


def run(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).stdout


def trained_again(result, out):
    return Prompt.load(Path(pretune.run_training(result.config, out=out).prompt))


def assert_same(ours, theirs):
    torch.testing.assert_close(ours.tensors, theirs.tensors, rtol=0, atol=0)
    assert replace(ours.with_member(tensors={}), select_on="") == replace(theirs.with_member(tensors={}), select_on="")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def small(images, clip_name):
    return {"data": images, "backbone": clip_name}


@pytest.fixture(scope="module")
def sampled(small, tmp_path_factory):
    return write_search(tmp_path_factory.mktemp("sampled"), **small, trials=5, encoder="mlp", residual=False)


def test_a_confirmed_winner_is_exported_and_its_configuration_repeats_it(small, tmp_path):
    awkward = {
        "class_names": {"cat": "null", "dog": "no: {a}, #1 é", "river": "1e3"},
        "base_classes": ["cat", "dog", "sea or lake"],
        "template": "{}: a #photo",
        "regularizer": "anchor",
        "weight_decay": 1e-5,
        "resize": "pad",
    }
    folder = write_search(
        tmp_path / "search", **small, **awkward, average_seeds=False, **{"confirm": True, "confirm.seeds": 2}
    )
    search, result = Search.open(folder), export(folder)
    assert (search.winner.role, result.repeats, result.notes) == ("confirmation", True, [])
    assert (result.val, result.test) == (search.winner.result.val, search.winner.result.test)
    assert (folder / "export/prompt.safetensors").read_bytes() == search.folder.prompt_path(search.winner).read_bytes()
    assert_same(trained_again(result, tmp_path / "again"), Prompt.load(Path(result.prompt)))


def test_a_sampled_trial_trains_again_on_its_own_seed(sampled, tmp_path):
    result = export(sampled, out=tmp_path / "out")
    assert result.repeats
    assert_same(trained_again(result, tmp_path / "again"), Prompt.load(Path(result.prompt)))
    assert [note.split(".")[0] for note in result.notes] == [
        "The winner is unconfirmed: it led on one seed, which is partly luck"
    ], "its one configuration has run, so the search is finished"
    definition = load_definition(result.config, {}, searching=False)
    assert (BUILT_IN.configure(definition.space.fixed), definition.settings.draws, definition.notes) == (
        result.params,
        [(3, 1)],
        [],
    )


def test_a_search_with_trials_to_come_exports_with_a_note_and_one_without_a_winner_is_refused(sampled, tmp_path):
    folder = shutil.copytree(sampled, tmp_path / "search")
    manifest = json.loads((folder / "search.json").read_text())
    manifest["planned"] = 5
    (folder / "search.json").write_text(json.dumps(manifest))
    assert "unfinished: 1 of its 5 trials" in export(folder).notes[0]
    shutil.rmtree(folder / "trials")
    with pytest.raises(InputError, match="no complete trial"):
        export(folder, out=tmp_path / "out")
    manifest["settings"]["select_on"] = "none"
    (folder / "search.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="select_on: none"):
        export(folder, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_one_data_set_of_a_papers_grid_with_a_plugin_repeats_without_the_plugins_file(small, ten, tmp_path):
    (plugin := tmp_path / "mine.py").write_text(PLUGIN)
    other = tiny.write_images(tmp_path / "other", tiny.TEN_CLASSES[:8], seed=1)
    grid = {"sampler": "grid", "shots": 2, "seeds": [5, 6], "protocol": "paper", "val_shots": 4, "views": "all"}
    own = {"data": [other, ten], "plugins": [plugin], "encoder": "mine", "bias": False}
    folder = write_search(tmp_path / "search", **small | grid | own)
    with pytest.raises(InputError, match=r"--data NAME: other, ten"):
        export(folder)
    result = export(folder, data="ten")
    assert result.prompt == str(folder / "export/ten/prompt.safetensors")
    assert result.test == Search.open(folder).winner.datasets["ten"].test
    plugin.unlink()
    assert_same(trained_again(result, tmp_path / "again"), Prompt.load(Path(result.prompt)))
    assert export(folder, data=str(shutil.copytree(ten, tmp_path / "ten"))).notes == []
    SearchFolder(folder).save_manifest(
        replace(Search.open(folder).manifest, plugins=[]), {}
    )  # as earlier formats have it
    assert "mine.py is gone" in export(folder, data="ten").notes[-1]
    with pytest.raises(InputError, match=r"mine\.py is gone"):
        export(folder, data="ten", refit=True)


def test_a_refit_finds_what_has_moved_and_is_what_train_gives_on_all_classes(small, images_copy, ten, tmp_path):
    before = tiny.write_open_clip(tmp_path / "before", quick_gelu=True)
    folder = write_search(tmp_path / "search", data=images_copy, backbone=before)
    data, backbone = images_copy.rename(tmp_path / "data"), f"local-dir:{Path(before[10:]).rename(tmp_path / 'after')}"
    assert "cannot be served" in export(folder).notes[-1]
    other = tiny.write_open_clip(tmp_path / "other", seed=1)
    for options, message in [
        ({}, "Say where they are now: --data"),
        ({"data": str(ten)}, "does not hold the images"),
        ({"data": str(data)}, "Say where that model is now: --backbone"),
        ({"data": str(data), "backbone": other}, "means nothing to"),
    ]:
        with pytest.raises(InputError, match=message):
            export(folder, refit=True, **options)

    printed = run("export", folder, "--refit", "--data", data, "--backbone", backbone)
    settings = SMALL | {"data": data, "backbone": backbone, "base_classes": "all", "training_seed": 77}
    alone, prompt = pretune.run_training(overrides=settings, out=tmp_path / "a"), folder / "export/prompt.safetensors"
    assert f"Test:       accuracy {alone.test.base:.1f}, balanced accuracy {alone.balanced.test:.1f}" in printed
    assert_same(Prompt.load(prompt), Prompt.load(Path(alone.prompt)))
    assert (len(Prompt.load(prompt).trained_on), Prompt.load(prompt).select_on) == (6, "val")
    assert (folder / "export/model/data/prompt.safetensors").read_bytes() == prompt.read_bytes()


@pytest.mark.parametrize("has_own_fingerprints", [True, False])
def test_a_refit_on_one_of_several_data_sets_refuses_a_changed_training_image(
    small, images_copy, ten, tmp_path, has_own_fingerprints
):
    folder = write_search(tmp_path / "search", **small | {"data": [images_copy, ten]})
    search = Search.open(folder)
    if not has_own_fingerprints:
        search.folder.save_manifest(
            replace(search.manifest, fingerprints={}, joint_fingerprints=search.manifest.draws), {}
        )
    assert export(folder, refit=True, data=str(images_copy)).refitted
    tiny.write_picture(images_copy / "images/0/0.png", 3)
    with pytest.raises(InputError, match="does not hold the images"):
        export(folder, refit=True, data=str(images_copy))


def test_a_search_on_all_classes_needs_no_refit_and_its_model_needs_no_bundle(small, tmp_path):
    import pandas
    from mlflow import pyfunc

    result = json.loads(run("export", write_search(tmp_path, **small, base_classes="all"), "--refit", "--json"))
    assert (result["refitted"], "nothing to do" in result["notes"][-1]) == (False, True)
    assert Path(result["prompt"]).read_bytes() == (tmp_path / "trials/0000/prompt.safetensors").read_bytes()
    file = small["data"] / "images/0/0.png"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path])
        [served] = pyfunc.load_model(result["model"]).predict(pandas.DataFrame([row(file.read_bytes())]))
    [expected] = json.loads(run("predict", tmp_path, file, "--json"))
    assert served["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-6)


def test_exporting_again_replaces_only_what_an_export_wrote(sampled, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    export(sampled, out=tmp_path, bundle=True)
    (tmp_path / "model/code/pretune/__pycache__").mkdir()
    (tmp_path / "model/code/pretune/__pycache__/api.cpython-311.pyc").touch()
    export(sampled, out=tmp_path)
    assert ((tmp_path / "notes.txt").read_text(), (tmp_path / "model/data/backbone").exists()) == ("mine", False)

    (tmp_path / "model/README").write_text("mine")
    (tmp_path / "config.yaml").write_text("edited")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"another --out:\n  - config\.yaml\n  - model/README$"):
        export(sampled, out=tmp_path)
    assert contents(tmp_path) == before
    with pytest.raises(InputError, match=r"prompt\.safetensors"):
        export(sampled, out=sampled / "trials/0000")


@pytest.mark.parametrize("failing", ["new/backbone", "new/model"])
def test_a_failure_while_writing_or_while_swapping_leaves_the_earlier_export(sampled, tmp_path, monkeypatch, failing):
    export(sampled, out=tmp_path)
    before, rename = contents(tmp_path), Path.rename

    def interrupted(path, target):
        if path.match(failing):
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        export(sampled, out=tmp_path, refit=failing == "new/model", bundle=failing == "new/backbone")
    after, receipt = contents(tmp_path), tmp_path / ".pretune-export.json"
    assert after | {receipt: b""} == before | {receipt: b""}
    assert not [*tmp_path.glob(".partial-*")]


def test_the_requirements_pin_all_that_serving_imports_and_never_name_pretune(sampled, tmp_path, monkeypatch):
    for name in ("uv.lock", "pyproject.toml"):
        (tmp_path / name).write_text("# the user's own project, which depends on pretune")
    monkeypatch.chdir(tmp_path)
    model = Path(export(sampled, out=tmp_path / "out").model)
    files = {"MLmodel", "code", "data", "conda.yaml", "python_env.yaml", "requirements.txt"}
    assert {path.name for path in model.iterdir()} == files
    pins = dict(line.split("==") for line in (model / "requirements.txt").read_text().split())
    assert "pretune" not in (model / "requirements.txt").read_text() + (model / "conda.yaml").read_text()
    assert all(metadata.version(name).startswith(version) for name, version in pins.items())

    graph = grimp.build_graph(
        "pretune", include_external_packages=True, exclude_type_checking_imports=True, cache_dir=None
    )
    imported = graph.find_upstream_modules("pretune.export.serving") | graph.find_upstream_modules(
        "pretune.config.request"
    )
    providers = metadata.packages_distributions()
    for module in imported - sys.stdlib_module_names - {"av"}:  # av is for videos
        assert module.startswith("pretune") or pins.keys() & {
            name.lower().replace("_", "-") for name in providers[module]
        }, module


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An offline Hugging Face cache. Returns where a repository's files go."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def repository(name):
        root = tmp_path / "hub" / f"models--tiny--{name}"
        (root / "refs").mkdir(parents=True)
        (root / "refs/main").write_text("0" * 40)
        return root / "snapshots" / ("0" * 40)

    return repository


@pytest.mark.parametrize("kind", ["tag", "hub open_clip", "hub siglip", "hub clip"])
def test_every_kind_of_backbone_is_bundled_whole(kind, hub, siglip_name, tmp_path, monkeypatch):
    name, source = "hf-hub:tiny/model", hub("model")
    if kind == "tag":
        tiny.write_open_clip(source)
        config = json.loads((source / "open_clip_config.json").read_text())["model_cfg"]
        tag = {"hf_hub": "tiny/model/", "quick_gelu": True, "mean": (0.1, 0.2, 0.3), "resize_mode": "squash"}
        monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", config)
        monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tiny", {"quick": tag | {"interpolation": "bilinear"}})
        name = "Tiny:quick"
    elif kind == "hub open_clip":
        words = shutil.copytree(siglip_name.removeprefix("local-dir:"), tmp_path / "hub/words")
        text = {"hf_tokenizer_name": str(words), "vocab_size": 60, "no_causal_mask": True, "pool_type": "last"}
        tiny.write_open_clip(source, text=text, custom_text=True)
    elif kind == "hub siglip":
        shutil.copytree(siglip_name.removeprefix("local-dir:"), source)
    else:
        tiny.write_transformers_clip(source)
    original = load_backbone(name)
    backbone.bundle_backbone(original, tiny.CLASSES, tmp_path / "first")
    shutil.rmtree(tmp_path / "hub")
    copy = load_backbone(f"local-dir:{(tmp_path / 'first').rename(tmp_path / 'moved')}")
    assert (copy.identity.fingerprint, copy.image.preprocess) == (
        original.identity.fingerprint,
        original.image.preprocess,
    )
    assert copy.text.tokenizer.encode("a Golden dog.") == original.text.tokenizer.encode("a Golden dog.")
    assert len({file.stat().st_mode for file in (tmp_path / "moved").iterdir()}) == 1
    if kind == "tag":
        preprocess = copy.image.preprocess
        assert (copy.text.activation, preprocess.mean, preprocess.fit) == ("quick_gelu", (0.1, 0.2, 0.3), "squash")


def test_a_copy_that_differs_is_refused(clip, tmp_path, monkeypatch):
    monkeypatch.setattr(
        backbone, "save_backbone", lambda _, folder, changed: tiny.write_open_clip(folder, quick_gelu=False)
    )
    with pytest.raises(InputError, match="differs in its weights"):
        backbone.bundle_backbone(clip, tiny.CLASSES, tmp_path)


def row(file):
    return {"image": base64.b64encode(file).decode()}


@pytest.fixture(scope="module")
def served(images, tmp_path_factory):
    """The address of a moved model whose backbone's folder is gone, and the folder of its prompt."""
    root = tmp_path_factory.mktemp("served")
    backbone = tiny.write_open_clip(root / "backbone", quick_gelu=True)
    search = write_search(root / "search", data=images, backbone=backbone, resize="pad")
    Path(export(search, out=root / "export", bundle=True).model).rename(root / "moved model")
    shutil.rmtree(root / "backbone")
    shutil.rmtree(search)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    environment = os.environ | MLFLOW_ENVIRONMENT | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(root / "empty")}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"
    for name in ("HF_HUB_CACHE", "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX"):
        environment.pop(name, None)
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", "moved model", "--env-manager", "local"]
    with (root / "log").open("w") as log, requests.Session() as session:
        session.trust_env = False
        server = psutil.Popen([*command, "-p", str(port)], cwd=root, env=environment, stdout=log, stderr=log)
        try:
            for _ in range(1500):
                assert server.poll() is None, (root / "log").read_text()
                with suppress(requests.ConnectionError):
                    session.get(f"http://127.0.0.1:{port}/ping", timeout=60).raise_for_status()
                    break
                time.sleep(0.2)
            yield lambda **body: session.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=60), root
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [*server.children(recursive=True), server]:
                    process.kill()
            server.wait()


@pytest.mark.parametrize("classes", [None, ["a crab", "cat", "shrimp, cooked"]])
def test_the_server_answers_as_predict_does(served, images, tmp_path, classes):
    post, root = served
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(images / "images/2/0.png").save(tmp_path / "turned.jpg", exif=exif)
    files = [images / "images/0/0.png", images / "images/5/1.png", tmp_path / "turned.jpg"]
    flags = ["--backbone", f"local-dir:{root}/moved model/data/backbone", "--json"]
    flags += [f'--classes="{name}"' for name in classes or ()]
    expected = json.loads(run("predict", root / "export", *files, *flags))

    rows, params = [row(file.read_bytes()) for file in files], {"classes": classes} if classes else {}
    wrapped = [base64.encodebytes(file.read_bytes()).decode() for file in files]
    for body in ({"dataframe_records": rows}, {"instances": rows}, {"inputs": {"image": wrapped}}):
        reply = post(**body, params=params)
        assert reply.status_code == 200, reply.text
        assert reply.json()["predictions"] == [
            {key: each[key] for key in ("label", "trained", "unknown")}
            | {key: pytest.approx(each[key], abs=1e-6) for key in ("probabilities", "confidence")}
            for each in expected
        ]
    assert [*(root / "moved model/code/pretune/export/__pycache__").glob("serving.*")], "the model's own code ran"


def test_the_server_names_the_row_that_it_cannot_read(served, images):
    post, _ = served
    path = images / "images/0/0.png"
    good = row(path.read_bytes())
    for bad, fault in [
        ({"image": str(path)}, "is not base64"),
        ({"image": ""}, "has no image"),
        (row(b"plain text"), "is not an image"),
        (row(path.read_bytes()[:200]), "cannot be decoded"),
        ({"image": None}, "has no image"),
    ]:
        reply = post(dataframe_records=[good, bad])
        assert (reply.status_code, f"Row 1 (counting from 0) {fault}" in reply.text) == (400, True), reply.text
    for classes, message in [(["cat"], "At least two class names"), (["cat", "dog " * 50], "need more")]:
        reply = post(dataframe_records=[good], params={"classes": classes})
        assert (reply.status_code, message in reply.text) == (400, True), reply.text
    assert post(dataframe_records=[good]).status_code == 200
