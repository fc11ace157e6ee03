"""No command replaces or deletes what it did not write, and none locks itself out of what it did."""

import os
import re
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from reports import ZERO_SHOT, by_hand, classifier, two_methods
from watching import Spy

import pretune
from pretune import ownership
from pretune.cache import label_folder, open_cache
from pretune.config.request import load_definition
from pretune.data.benchmarks import BENCHMARKS
from pretune.data.benchmarks.download import download_benchmark
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.export.driver import replacing
from pretune.importing.conversion import import_prompt
from pretune.model.prompt import Prompt
from pretune.ownership import LOG_HEADING, Receipt
from pretune.report.page.writing import write_report
from pretune.search import driver
from pretune.search.opening import admitted
from pretune.store.folder import SearchFolder
from pretune.store.guarding import check_folder
from pretune.store.remote import Place
from pretune.tracking import ui
from pretune.tracking.store import check_own_store, connect, folder_uri
from pretune.training.workers import InProcessExecutor

pytestmark = pytest.mark.usefixtures("without_onednn")

STORED = Path(__file__).parents[1] / "stored"
MINE = b"image,label\nmine.png,cat\n"


class Idle(Spy):
    """Fails at the first sign of work."""

    def stage(self, text):
        pytest.fail(f"Work began before the refusal: {text}")


def put(folder, *names, content=MINE):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def refused(folder, call):
    """Return the files that the refusal names. Nothing in the folder may have changed."""
    before = contents(folder)
    with pytest.raises(InputError, match="Move them away, or ") as refusal:
        call()
    assert contents(folder) == before
    return re.findall(r"(?m)^  - (.*)", str(refusal.value))


def edit_later(file):
    put(file.parent, file.name, content=file.read_bytes() + b"\n")
    os.utime(file, (0, file.stat().st_mtime + 10))


def test_a_receipt_gives_up_only_its_own_unchanged_files(tmp_path):
    receipt = Receipt("report", tmp_path)
    put(tmp_path, "notes.txt")
    receipt.replace_files({"a": b"1", "b": b"2", "c": b"3"})
    receipt.replace_files({"a": b"4", "c": b"5"})
    assert contents(tmp_path).keys() == {".pretune-report.json", "notes.txt", "a", "c"}
    assert refused(tmp_path, lambda: Receipt("train", tmp_path).replace_files({"a": b"4"})) == ["a"]

    put(tmp_path, "c")
    assert refused(tmp_path, lambda: receipt.replace_files({"a": b"6", "notes.txt": b"7"})) == ["c", "notes.txt"]


def test_a_link_a_folder_and_a_file_in_place_of_a_folder_are_in_the_way(tmp_path):
    out = tmp_path / "out"
    receipt = Receipt("report", out)
    receipt.replace_files({"moved": b"1"})
    (out / "moved").rename(tmp_path / "kept")
    (out / "moved").symlink_to(tmp_path / "kept")
    (out / "dangling").symlink_to(tmp_path / "unmounted")
    (out / "folder").mkdir()
    put(out, "file")
    new = dict.fromkeys(["dangling", "folder", "file/inner"], b"2")
    assert refused(tmp_path, lambda: receipt.replace_files(new)) == ["dangling", "file", "folder", "moved"]


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("writes", range(4))
def test_a_kill_after_any_write_leaves_what_the_next_run_replaces(tmp_path, monkeypatch, writes, is_first):
    receipt, write, left = Receipt("report", tmp_path), ownership.write_atomically, iter(range(writes))
    if not is_first:
        receipt.replace_files({"a": b"1", "old": b"1"})

    def dying(path, content):
        if next(left, None) is None:
            put(tmp_path, ".a.123.partial")
            raise KeyboardInterrupt
        write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(ownership, "write_atomically", dying)
        with pytest.raises(KeyboardInterrupt):
            receipt.replace_files({"a": b"2", "b": b"2"})
    receipt.replace_files({"a": b"3"})
    assert contents(tmp_path).keys() == {".pretune-report.json", "a"}
    assert (tmp_path / "a").read_bytes() == b"3"


def test_a_receipt_reaches_nothing_outside_its_folder(tmp_path):
    Receipt("report", tmp_path).replace_files({"a": b"1"})
    listed = (tmp_path / ".pretune-report.json").read_bytes()
    put(tmp_path, "out/.pretune-report.json", content=listed.replace(b'"a"', b'"../a"'))
    with pytest.raises(InputError, match="is damaged"):
        Receipt("report", tmp_path / "out").replace_files({})
    assert (tmp_path / "a").exists()


def report(folder, out=None, observer=None, **options):
    return write_report(Search.open(folder), out, observer or Spy(), **options)


def test_a_report_is_refused_at_once_over_a_label_table(tmp_path):
    classifier(tmp_path / "search")
    put(tmp_path, "classes.csv")
    assert refused(tmp_path, lambda: report(tmp_path / "search", tmp_path, Idle())) == ["classes.csv"]


def test_a_report_twice_leaves_the_users_tables_and_is_refused_only_over_those_that_it_has(tmp_path):
    by_hand(tmp_path / "search")("baseline", 0, (40, 40), (40, 40), params=ZERO_SHOT, epochs=1)
    put(tmp_path, "budget.csv", "costs.csv")
    for _ in range(2):
        page, *_ = report(tmp_path / "search", tmp_path)
    assert [(tmp_path / name).read_bytes() for name in ("budget.csv", "costs.csv")] == [MINE, MINE]

    two_methods(tmp_path / "other")
    assert refused(tmp_path, lambda: report(tmp_path / "other", tmp_path)) == ["budget.csv", "costs.csv"]
    put(tmp_path, page.name)
    assert refused(tmp_path, lambda: report(tmp_path / "search", tmp_path, Idle())) == ["report.html"]


def test_a_report_of_the_first_release_is_replaced_unless_it_was_edited_or_is_the_data(tmp_path):
    folder = shutil.copytree(STORED / "classifier-v2", tmp_path / "search")
    out = shutil.copytree(STORED / "report-v2", folder / "report")
    edit_later(out / "standings.tex")
    put(out, "classes.csv", "budget.csv")
    for file in {*out.iterdir()} - {out / "standings.tex"}:
        os.utime(file, (0, 0))
    assert refused(out, lambda: report(folder, None, Idle())) == ["classes.csv", "standings.tex"]

    for name in ("classes.csv", "standings.tex"):
        (out / name).unlink()
    with pytest.raises(InputError, match=r"needs .*suspected-labels\.csv, and would replace it"):
        report(folder, None, Idle(), data=[str(out / "suspected-labels.csv")])
    files = report(folder)
    assert contents(out).keys() == {".pretune-report.json", "budget.csv", *(file.name for file in files)}


@pytest.fixture(scope="module")
def small(clip_name, images):
    return {"data": images, "backbone": clip_name, "method": "coop", "epochs": 2, "views": 1, "shots": 2}


@pytest.fixture(scope="module")
def search(small, tracking_uri):
    def search(out, observer=None, store=tracking_uri, **overrides):
        definition = load_definition(None, small | {"trials": 1, "lr": [0.01, 0.02]} | overrides)
        return driver.search(definition, out, store, observer or Spy(), executor=InProcessExecutor(gpu=False))

    return search


@pytest.fixture(scope="module")
def ended(search, tmp_path_factory):
    return Path(search(tmp_path_factory.mktemp("ended")).out)


@pytest.fixture
def out(ended, tmp_path):
    return shutil.copytree(ended, tmp_path / "out")


def train_idly(small, out):
    driver.train(load_definition(None, small, searching=False), out, None, Idle())


def test_train_replaces_its_own_run_with_or_without_a_receipt_and_nothing_else(small, ended, tmp_path):
    put(tmp_path, "record.json", "prompt.safetensors", "checkpoint-500.pt", ".lock")
    assert refused(tmp_path, lambda: train_idly(small, tmp_path)) == ["prompt.safetensors", "record.json"]
    for name in ("record.json", "prompt.safetensors"):
        shutil.copy(ended / "trials/0000" / name, tmp_path)
    assert refused(tmp_path, lambda: train_idly(small, tmp_path)) == ["prompt.safetensors", "record.json"]

    for name in ("record.json", "prompt.safetensors"):
        (tmp_path / name).unlink()
    pretune.run_training(overrides=small, out=tmp_path)
    pretune.run_training(overrides=small | {"lr": 0.03}, out=tmp_path)
    (tmp_path / ".pretune-train.json").unlink()  # as the first release left its runs
    result = pretune.run_training(overrides=small | {"lr": 0.04}, out=tmp_path)
    assert Prompt.load(Path(result.prompt)).params["lr"] == 0.04
    assert [(tmp_path / name).read_bytes() for name in ("checkpoint-500.pt", ".lock")] == [MINE, MINE]

    (tmp_path / ".pretune-train.json").unlink()
    edit_later(tmp_path / "record.json")
    assert refused(tmp_path, lambda: train_idly(small, tmp_path)) == ["record.json"]
    shutil.copy(ended / "trials/0000/prompt.safetensors", tmp_path)
    assert "prompt.safetensors" in refused(tmp_path, lambda: train_idly(small, tmp_path))


@pytest.mark.parametrize("run", ["trials/0000", "trials/0007", "trials/0007/ten"])
def test_no_other_command_writes_into_a_run_of_a_search_even_one_that_is_yet_to_come(small, out, run):
    before = contents(out)
    for command in (
        lambda: train_idly(small, out / run),
        lambda: import_prompt("model.pth.tar", out / run / "prompt.safetensors", None, Idle()),
        replacing(out / run, [], "").__enter__,
    ):
        with pytest.raises(InputError, match=r"trials/000\d belongs to a search"):
            command()
    assert contents(out) == before


def test_an_export_does_not_delete_the_backbone_that_it_names(tmp_path):
    out = shutil.copytree(STORED / "export-v1", tmp_path / "export")
    with pytest.raises(InputError, match=r"needs .*model/data/backbone, and would replace it"):
        replacing(out, ["model"], f"local-dir:{out}/model/data/backbone").__enter__()
    assert contents(out) == contents(STORED / "export-v1")


def test_a_search_is_refused_at_once_over_its_own_labels_and_any_other_file_with_one_of_its_names(
    search, images, tmp_path
):
    shutil.copytree(images, tmp_path / "data")
    (tmp_path / "data/split.json").rename(labels := tmp_path / "data/labels.json")
    assert refused(tmp_path, lambda: search(tmp_path, Idle(), data=labels)) == ["data/labels.json"]

    names = ["baselines", "ray.log", "trials/0000/checkpoint-3.pt", "trials/0001/record.json", "trials/0002"]
    put(tmp_path, *names, "trials/0000/notes.txt", "trials/mine/record.json")
    (tmp_path / "search.json").symlink_to(tmp_path / "unmounted")
    assert refused(tmp_path, lambda: search(tmp_path, Idle())) == sorted([*names, "search.json"])


def test_a_search_that_goes_on_spares_what_has_since_taken_the_place_of_its_files(search, images, out):
    listing = f"data/{images.name}.json"
    put(out, listing)
    put(out, "trials/0001/prompt.safetensors")
    shutil.copytree(out / "trials/0000", out / "refits/0000")
    kept = [f"refits/0000/{name}" for name in ("predictions.npy", "prompt.safetensors", "record.json")]
    expected = [listing, *kept, "trials/0001/prompt.safetensors"]
    assert refused(out, lambda: search(out, Idle(), trials=2)) == expected


def test_the_next_round_of_a_classifier_is_checked_too(tmp_path):
    folder = shutil.copytree(STORED / "classifier-v2", tmp_path / "search")
    stored = Search.open(folder).definition
    put(folder, listing := f"rounds/0003/data/{next(iter(stored.sources))}.json")
    definition = replace(stored, settings=replace(stored.settings, data="digits"))
    place = Place.latest(Search.open(folder).settings, folder)
    found = refused(folder, lambda: admitted(place, definition))
    assert found == [listing]


def test_what_a_killed_search_left_is_its_own_and_tidying_removes_nothing_else(ended, images, out, tmp_path):
    listing = f"data/{images.name}.json"
    put(tmp_path / "begun", listing, content=(ended / listing).read_bytes())
    put(tmp_path / "begun", "ray.log", content=f"{LOG_HEADING}Ray's words".encode())
    check_folder(SearchFolder(tmp_path / "begun"), [images.name], None)

    put(out, "probes/0000/predictions.npy", "data/.labels.json.partial", "trials/0000/.notes.1.partial")
    put(out, ".search.mine.partial", ".mlflow.mine.partial/notes.txt", "trials/mine/.record.json.1.partial")
    before = contents(out)
    put(out, ".search.json.1.partial", "data/.ten.json.1.partial", ".mlflow.a1b2c3d4.partial/mlflow.db")
    put(out, "trials/0000/.record.json.1.partial", "trials/0000/ten/.prompt.safetensors.1.partial")
    check_folder(SearchFolder(out), [images.name], None)
    SearchFolder(out).tidy(print)
    assert contents(out) == before


def test_a_storage_keeps_its_files_gets_none_of_the_users_and_finishes_a_fetch(search, images, out, tmp_path):
    storage, names = tmp_path / "shared", [f"data/{images.name}.json", "driver", "trials/0000/prompt.safetensors"]
    put(storage / "out", *names)
    assert refused(storage, lambda: search(out, Idle(), storage=str(storage))) == names

    shutil.rmtree(storage)
    put(out, "data/patients.json")
    search(out, storage=str(storage))
    assert [*contents(storage / "out/data")] == [f"{images.name}.json"]

    (out / "trials/0000/record.json").unlink()  # which a fetch writes last
    search(out, spy := Spy(), storage=str(storage))
    assert (spy.started, (out / "trials/0000/record.json").exists()) == ([], True)


def test_the_users_own_mlflow_store_is_left_alone(search, out, cli):
    connect(folder_uri(out))
    check_own_store("pretune search", out)
    with closing(sqlite3.connect(out / "mlflow.db")) as database, database:
        database.execute("UPDATE experiments SET name = 'mine' WHERE name = 'pretune'")
    assert refused(out, lambda: search(out, Idle(), store=None)) == ["mlflow.db"]
    assert refused(out, lambda: ui.prepare(out, pytest.fail)) == ["mlflow.db"]
    assert "is not pretune's" in cli("report", out).stderr

    with closing(sqlite3.connect(out / "mlflow.db")) as database, database:
        assert database.execute("DELETE FROM experiments WHERE name != 'Default'").rowcount == 1
    check_own_store("pretune search", out)  # a kill came before pretune had made its experiment


def test_a_cache_among_the_users_files_neither_uses_nor_clears_any(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PRETUNE_CACHE", str(cache := tmp_path / "home"))
    put(cache, "pixels-v1/notes.txt", "hidden-v2/notes.txt", "pictures-v1.sqlite")
    with closing(sqlite3.connect(cache / "features-v2.sqlite")) as database:
        database.execute("CREATE TABLE entries (name, price)")
    assert refused(cache, open_cache("features-v2", "a test").__enter__) == ["features-v2.sqlite"]
    before = contents(cache)

    with open_cache("features-v1", "a test"):
        label_folder("pixels-v1", "a test")
        label_folder("towers-v1", "a test")
    put(cache, f"pixels-v1/{'0' * 64}", f"pixels-v1/.{'1' * 64}.7.partial", f"towers-v1/{'0' * 16}.safetensors")
    notes = cli("cache", "--clear").stderr
    assert (contents(cache), (cache / "towers-v1").exists()) == (before, False)
    assert re.findall(r"home/(\S+) stays", notes) == ["features-v2.sqlite", "pictures-v1.sqlite", "pixels-v1/notes.txt"]


def test_a_download_leaves_a_link_to_a_disk_that_is_not_mounted(tmp_path, monkeypatch):
    monkeypatch.setenv("PRETUNE_DATA", str(tmp_path))
    monkeypatch.setattr("pretune.data.benchmarks.download._fetch", lambda *_: pytest.fail("It began to download"))
    benchmark = replace(BENCHMARKS["dtd"], archive=None)
    (tmp_path / "dtd").mkdir()
    (tmp_path / "dtd" / benchmark.listing).symlink_to(tmp_path / "unmounted")
    assert refused(tmp_path, lambda: download_benchmark(benchmark, print)) == [benchmark.listing]
