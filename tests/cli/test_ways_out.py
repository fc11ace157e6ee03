"""Faults of files and machines. Each message's advice is followed, and must work."""

import errno
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import tiny
from watching import Spy, story

from pretune import process
from pretune.cluster import connecting
from pretune.config.request import load_definition
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.inference.locating import load_saved
from pretune.model.prompt import Prompt
from pretune.search import driver
from pretune.store.run import label
from pretune.training.workers import InProcessExecutor

pytestmark = pytest.mark.usefixtures("without_onednn")


@pytest.fixture
def search(clip_name, images_copy, tracking_uri, tmp_path):
    small = {"data": images_copy, "backbone": clip_name, "epochs": 6, "views": 1, "trials": 2, "concurrency": 1}

    def search(observer=None, out="out", **overrides):
        definition = load_definition(None, small | {"lr": {"low": 0.001, "high": 0.1}} | overrides)
        executor = InProcessExecutor(gpu=False)
        return driver.search(definition, tmp_path / out, tracking_uri, observer or Spy(), executor=executor)

    return search


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PRETUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


class Meddler(Spy):
    """Does something once, when the first images are about to be encoded."""

    def __init__(self, deed):
        super().__init__()
        self.deeds = [deed]

    def images(self, doing, done, total):
        if doing.startswith("Encoding") and self.deeds:
            self.deeds.pop()()


def test_changed_images_are_named_and_restoring_them_resumes(search, images_copy):
    search(trials=1)
    file = images_copy / "images/0/1.png"
    original = file.read_bytes()
    tiny.write_picture(file)
    with pytest.raises(InputError, match=r"(?s)another --out.*not what it was at the start.*have changed: 0/1\.png$"):
        search()
    file.write_bytes(original)
    assert len(search().trials) == 2


@pytest.mark.parametrize(("deed", "fault"), [(Path.unlink, "cannot be read: No such"), (tiny.write_picture, "changed")])
def test_an_image_that_goes_or_changes_during_encoding_is_named(search, images_copy, cache, deed, fault):
    file = images_copy / "images/0/19.png"
    original = file.read_bytes()
    with pytest.raises(InputError, match=rf"0/19\.png .*{fault}.*Restore it"):
        search(Meddler(lambda: deed(file)))
    file.write_bytes(original)
    assert search(trials=1).finished


def test_a_winner_whose_prompt_is_damaged_is_trained_again_and_no_rung_stops_it(search, cli, images, monkeypatch):
    first = search()
    tensors = Prompt.load(file := Path(first.winner.prompt)).tensors
    file.write_bytes(file.read_bytes()[:-9])
    assert "run that search's command again" in cli("predict", first.out, images, status=2).stderr
    monkeypatch.setattr("pretune.search.sampling.Asha.passes", lambda *_: False)
    again = search(spy := Spy())
    assert spy.started == [f"trial {first.winner.number}"]
    assert story(again) == story(first)
    assert Prompt.load(file).tensors["context"].equal(tensors["context"])


@pytest.mark.parametrize("damage", [b"\xff" * 96, bytes(96), b"short", np.full(24, 3, "<f4").tobytes()], ids=len)
def test_damaged_features_are_encoded_again(make_task, clip, cache, damage):
    sound = make_task(clip)
    for file in cache.glob("*.sqlite"):
        with closing(sqlite3.connect(file)) as connection, connection:
            connection.execute("UPDATE entries SET value = ? WHERE rowid % 3 = 0", (damage,))
    encoded = []
    for _ in range(2):
        task = make_task(clip, progress=lambda done, total: encoded.append(total))
        assert np.allclose(task.test.views[0].features, sound.test.views[0].features, atol=1e-5)
    assert set(encoded) == {40}


def test_damaged_weights_in_the_cache_stop_predict_until_it_is_cleared(search, cli, images, cache):
    arguments = "predict", search(trials=1).out, images / "images/0/0.png", "--json"
    sound = json.loads(cli(*arguments).stdout)
    [file] = cache.glob("towers-*/*.safetensors")
    content = file.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    file.write_bytes(content[:start] + b"\xff" * (len(content) - start))
    assert "pretune cache --clear" in cli(*arguments, status=2).stderr
    cli("cache", "--clear")
    assert json.loads(cli(*arguments).stdout)[0]["label"] == sound[0]["label"]


def test_the_cache_is_not_cleared_under_a_search_but_is_after_one_was_killed(search, cli, cache):
    class Clearer(Spy):
        def update(self, run):
            self.notes.append(cli("cache", "--clear", status=2).stderr)

    assert search(spy := Clearer(), trials=1).finished
    assert f"process {os.getpid()}, is using" in spy.notes[-1]
    dying = "import os; from pretune.cache import cache_in_use\nwith cache_in_use(): os._exit(0)"
    subprocess.run([sys.executable, "-c", dying], check=True)
    cli("cache", "--clear")
    assert [*cache.iterdir()] == []


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("learning_rate", "Did you mean 'lr'?"),
        ("TRAINER.COOP.N_CTX", "Did you mean 'context_length'?"),
        ("num-samples", "Did you mean 'trials'?"),
        ("lerning_rate", "Did you mean 'lr'?"),
        ("csc", "no class-specific context"),
        ("zzz", "The nearest is"),
    ],
)
def test_an_unknown_key_gets_one_suggestion(key, advice):
    with pytest.raises(InputError) as refusal:
        load_definition(None, {key: 1})
    assert advice in str(refusal.value)
    assert len(str(refusal.value)) < 220


def test_a_long_folder_for_ray_is_reached_through_a_short_link(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(long := tmp_path / ("scratch" * 12)))
    with connecting._temp_folder() as folder:
        Path(folder, "kept").touch()
        assert len(folder) <= 30
    assert (Path(folder).exists(), (long / "kept").exists()) == (False, True)
    shutil.rmtree(long)
    long.touch()
    with pytest.raises(InputError, match=r"RAY_TMPDIR is too long.*Shorten it"), connecting._temp_folder():
        pass


@pytest.mark.parametrize(
    ("membership", "files", "slurm", "expected"),
    [
        ("0::/job/step", {"job/memory.max": 5000, "job/step/memory.max": "max"}, {}, 5000),
        ("3:cpu:/a\n4:memory:/docker/id", {"memory/memory.limit_in_bytes": 7000, "a/memory.max": 1}, {}, 7000),
        ("0::/", {}, {"SLURM_MEM_PER_CPU": "2", "SLURM_CPUS_ON_NODE": "3"}, 6 * 2**20),
        ("0::/", {"memory.max": 2**21}, {"SLURM_MEM_PER_NODE": "0"}, 2**21),
    ],
)
def test_the_memory_limit_is_a_containers_or_a_jobs(tmp_path, monkeypatch, membership, files, slurm, expected):
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(process, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(process, "_GROUPS", tmp_path)
    monkeypatch.setattr(os, "environ", slurm)
    assert process.memory_limit() == expected


@pytest.mark.parametrize("name", ["best-v2", "confirmed-v1", "classifier-v2"])
def test_no_damaged_record_takes_the_winner_or_the_status_with_it(name, cli, tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "stored" / name, tmp_path / "out")
    search = Search.open(out)
    winner, weights = search.winner, load_saved(out).to_bytes()
    for run in search.runs:
        file = search.folder.folder_of(run) / "record.json"
        whole = file.read_bytes()
        file.write_bytes(b"")
        assert f"{file.parent.parent.name}/{file.parent.name}" in cli("status", out).stdout
        if run.role == "trial":
            cli("report", out, "--out", tmp_path / f"report-{run.number}")
        if run.key != winner.key:
            assert len(load_saved(out, (notes := []).append).to_bytes()) == len(weights)
            assert "are damaged" in notes[0]
            # The reruns are the evidence, and without one of them another may lead.
            now = Search.open(out).winner
            assert now.role == winner.role if run.role == "confirmation" else now.key == winner.key, label(run)
        file.write_bytes(whole)


def test_a_search_does_a_run_with_a_damaged_record_again_and_keeps_its_files(search, tmp_path):
    before = search()
    (tmp_path / "out/trials/0001/record.json").write_bytes(b"")
    assert story(search(spy := Spy())) == story(before)
    assert spy.started == ["trial 1"]
    assert (tmp_path / "out/trials/0001.damaged-1/prompt.safetensors").exists()


def test_a_full_disk_is_named_by_train_and_by_an_export(search, cli, clip_name, images, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    out = search().out
    monkeypatch.setattr("pretune.export.onnx_model._trace", full)
    assert f"The disk of {Path(out, 'export')} is full" in cli("export", out, "--onnx", status=1).stderr
    monkeypatch.setattr(os, "fsync", full)
    given = ["--method", "zeroshot", "--data", images, "--backbone", clip_name, "--out", "run"]
    assert f"The disk of {Path(out).with_name('run')} is full" in cli("train", *given, status=1).stderr
