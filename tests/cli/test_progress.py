"""What a search says is left, as it runs and in `pretune status`."""

import json
import re
import shutil
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import filelock
import pytest

from pretune.cli.display import Forecast
from pretune.decision.forecast import seconds_left
from pretune.decision.plan import owed, runs_left
from pretune.decision.search import Search
from pretune.store.folder import SearchFolder

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.usefixtures("in_process", "rough_probe")
@pytest.mark.parametrize(
    ("settings", "metric"),
    [
        ("select_on=base_folds objective=new confirm.top=1 confirm.seeds=2", "New"),
        ("base_classes=all method=[coop,pre] equal_budget=method confirm.seeds=2", "balanced"),
    ],
)
def test_progress_counts_every_run_from_the_start(cli, clip_name, ten, tracking_uri, settings, metric, monkeypatch):
    monkeypatch.setattr("pretune.cli.display._SECONDS_TO_A_PACE", 0)
    arguments = ["search", "--space", "pre", "--data", ten, "--backbone", clip_name, "--trials", "2", "--json"]
    arguments += [f"--set={each}" for each in f"{settings} epochs=1 views=1 shots=2 test_shots=1".split()]
    done = cli(*arguments, "--tracking-uri", tracking_uri)
    result = json.loads(done.stdout)
    total = sum(len(result[role]) for role in ("baselines", "trials", "refits", "confirmations", "probes", "ensembles"))
    ends = re.findall(r"^\[(\d+)/(\d+) runs(.*?)\] .* complete: val (\w+)", done.stderr, re.MULTILINE)
    assert result["confirmations"]
    assert [(int(count), int(of), name) for count, of, _, name in ends] == [
        (n + 1, total, metric) for n in range(total)
    ]
    best = result["best"]
    assert ends[-1][2] == f", best {best['objective']:.1f} by trial {best['number']}"
    assert " left" in ends[-2][2]
    status = json.loads(cli("status", result["out"], "--json").stdout)
    assert (status["state"], status["metric"], status["seconds_left"]) == ("finished", metric.lower(), 0)


def test_confirmation_runs_are_weighed_by_their_whole_epochs_and_trials_by_what_pruning_leaves():
    search = Search.open(STORED / "search-v1")
    settings = search.manifest.settings | {"confirm": True, "confirm.top": 2, "confirm.seeds": 3}
    runs = [replace(run, seconds=10.0 * run.epochs) for run in search.runs]
    search = Search(search.folder, replace(search.manifest, settings=settings, planned=9), runs)
    assert runs_left(search) == {"trial": 3, "confirmation": 9}
    # Half of the trials pass the rung at epoch 2, and half of those the next.
    assert seconds_left(search, owed(search)) == pytest.approx(3 * 10 * (2 + 2 / 2 + 2 / 4) + 9 * 10 * 6)


def test_no_time_is_forecast_until_some_trials_and_every_method_have_been_timed():
    search = Search.open(STORED / "search-v1")
    runs = [replace(run, seconds=10.0 * run.epochs) for run in search.runs]

    def forecast(trials, **changes):
        ended = [run for run in runs if run.role != "trial" or run.number < trials]
        partial = Search(search.folder, replace(search.manifest, planned=24, **changes), ended)
        return seconds_left(partial, owed(partial))

    assert (forecast(0), forecast(3), forecast(4) > 0) == (None, None, True)
    [preset] = search.manifest.defaults
    assert forecast(6, defaults=[preset, preset | {"method": "maple"}]) is None


def test_a_template_that_an_edit_fixed_is_owed_its_zero_shot_run():
    search = Search.open(STORED / "search-v1")
    first, *others = search.manifest.baselines
    manifest = replace(search.manifest, baselines=[first | {"template": "a sketch of {}"}, *others])
    assert runs_left(replace(search, manifest=manifest)) == {"baseline": 1}


def test_progress_reads_the_folder_only_once(interrupted):
    search = Search.open(interrupted.path)
    forecast = Forecast(search)
    (interrupted.path / "data/ten.json").write_text("unreadable")
    forecast.hear(replace(search.best, number=2, results={"ten": replace(search.best.result, objective=99)}))
    assert forecast.best.number == 2


@pytest.fixture
def interrupted(tmp_path):
    """A confirmed search that lacks one rerun, and has begun another."""
    folder = SearchFolder(shutil.copytree(STORED / "confirmed-v1", tmp_path / "my search"))
    shutil.rmtree(folder.path / "confirmations/0003")
    [begun] = [run for run in folder.runs() if (run.role, run.number) == ("confirmation", 2)]
    folder.save(replace(begun, state="running", results={}, curve=begun.curve[:1]))
    return folder


def test_status_says_what_is_left_and_how_to_go_on(cli, interrupted):
    status = json.loads(cli("status", "my search", "--json").stdout)
    assert (status["state"], status["best"]["number"], status["seconds_left"]) == ("stopped", 1, None)
    assert status["runs"]["confirmation"] == {"complete": 2, "pruned": 0, "failed": 0, "left": 2}
    assert [(run["name"], run["epochs"]) for run in status["begun"]] == [("qnet defaults, seed 2001", 1)]
    text = cli("status", "my search").stdout
    assert re.search(r"(?s)not running.*Interrupted: qnet.*Best trial so far: trial 1.*--out 'my search'", text)


def test_status_sees_the_lock_without_ever_taking_it(cli, interrupted, monkeypatch, tmp_path):
    with interrupted.locked(), SearchFolder(tmp_path / "new").locked(), monkeypatch.context() as patch:
        patch.delattr("fcntl.flock")
        patch.delattr(filelock, "FileLock")
        assert re.search(r"(?s)is running.*Running: qnet", cli("status", "my search").stdout)
        assert "has stored no search yet" in cli("status", "new").stdout
    assert "not running" in cli("status", "my search").stdout
    assert "holds no search" in cli("status", "new", status=2).stderr


def test_status_tells_a_folder_from_a_job(cli, interrupted, monkeypatch):
    asked = []
    monkeypatch.setattr(import_module("pretune.cli.looking"), "show_jobs", lambda *given: asked.append(given[:2]))
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS", raising=False)
    assert "give --address" in cli("status", status=2).stderr
    assert "give --address" in cli("status", "pretune-0123abcd", status=2).stderr
    assert "a folder has none" in cli("status", "my search", "--follow", status=2).stderr

    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", "set")
    assert "not running" in cli("status", "my search").stdout
    cli("status")
    cli("status", "pretune-0123abcd")
    cli("status", "pretune-0123abcd", "--address", "given")
    assert asked == [("set", None), ("set", "pretune-0123abcd"), ("given", "pretune-0123abcd")]
