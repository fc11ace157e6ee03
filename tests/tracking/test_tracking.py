"""A search in MLflow while it runs, after it breaks off, and after its space is edited."""

import itertools
import json
import shutil
import sqlite3
from collections import OrderedDict
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from mlflow import MlflowClient
from watching import Spy, children

from pretune.config.request import load_definition
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.search import driver
from pretune.store.folder import SearchFolder
from pretune.store.run import label
from pretune.tracking import tracker, ui
from pretune.tracking.store import connect, folder_uri
from pretune.tracking.tracker import SearchTracker
from pretune.tracking.view import View
from pretune.training.workers import InProcessExecutor, Runner

pytestmark = pytest.mark.usefixtures("without_onednn")

EPOCHS = 6
ALL_EPOCHS = list(range(1, EPOCHS + 1))


@pytest.fixture(scope="module")
def search(clip_name, images):
    small = {"data": images, "backbone": clip_name, "epochs": EPOCHS, "views": 1, "shots": 2, "trials": 2}
    small |= {"concurrency": 1, "sampler": "random", "asha": False, "encoder": "mlp"}
    small |= {"lr": {"low": 0.001, "high": 0.01}}

    def search(out, observer=None, **overrides):
        definition = load_definition(None, small | overrides)
        return driver.search(definition, out, None, observer or Spy(), executor=InProcessExecutor(gpu=False))

    return search


@pytest.fixture(scope="module")
def ended(search, tmp_path_factory):
    return search(tmp_path_factory.mktemp("ended"))


@pytest.fixture
def out(ended, tmp_path, monkeypatch):
    """A copy of that search, with its store. MLflow must forget where its runs' artifacts were."""
    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._artifact_repos_cache", OrderedDict())
    return shutil.copytree(ended.out, tmp_path / "out")


@pytest.fixture
def client(out):
    return connect(folder_uri(out)).client


@pytest.fixture
def eager(monkeypatch):
    """Every second epoch saves a checkpoint, and MLflow hears of each epoch."""

    def is_due(runner):
        return next(vars(runner).setdefault("turns", itertools.cycle([False, True])))

    monkeypatch.setattr(Runner, "_is_checkpoint_due", property(is_due))
    monkeypatch.setattr(tracker, "CURVE_SECONDS", 0)
    monkeypatch.setattr(tracker, "_CURVE_FACTOR", 0)


def runs_of_trial(client, number):
    return client.search_runs(["1"], f"tags.`pretune.role` = 'trial' AND tags.`pretune.number` = '{number}'")


def losses(client, run_id):
    return sorted((point.step, point.value) for point in client.get_metric_history(run_id, "train/loss"))


def recorded_losses(out, number):
    [run] = [each for each in SearchFolder(out).runs() if (each.role, each.number) == ("trial", number)]
    return [(point.epoch, point.loss) for point in run.curve]


def statuses(client):
    return {run.info.status for run in client.search_runs(["1"])}


def break_off(search, out, *, is_killed):
    """End a third trial at its fifth epoch, one past a checkpoint. A driver that is killed tells MLflow no more."""

    def interrupt(run):
        if (label(run), run.epochs) == ("trial 2", 5):
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        if is_killed:
            patch.setattr(tracker.BufferedTracker, "close", lambda *_: None)
        with pytest.raises(KeyboardInterrupt):
            search(out, Spy(interrupt), trials=3)


def test_an_edited_space_goes_on_in_its_parent_run_which_keeps_each_version(search, ended, out, client, tmp_path):
    wider = {"lr": {"low": 0.001, "high": 0.1}, "encoder": ["mlp", "bilstm"]}
    wider |= {"regularizer": ["none", "anchor"], "regularizer_weight": [1, 2]}
    edited = search(out, trials=3, **wider)
    parent = client.get_run(edited.run_id).data
    assert (edited.run_id, parent.tags["pretune.space"]) == (ended.run_id, "2")
    assert [yaml.safe_load(parent.params[key])["high"] for key in ("lr", "space/2/lr")] == [0.01, 0.1]
    for path, encoder in [("spaces/1.yaml", "mlp"), ("spaces/2.yaml", wider["encoder"])]:
        file = Path(client.download_artifacts(edited.run_id, path, tmp_path))
        assert yaml.safe_load(file.read_text())["parameters"]["encoder"] == encoder

    runs = [client.get_run(trial.run_id).data for trial in edited.trials]
    assert [run.tags["pretune.space"] for run in runs] == ["1", "1", "2"]
    assert [run.metrics["seconds"] for run in runs] == [trial.seconds for trial in edited.trials]
    assert [(run.params["regularizer"], run.params["regularizer_weight"]) for run in runs[:2]] == [("none", "")] * 2
    assert len(children(edited)) == len(SearchFolder(out).runs())


def test_a_trial_is_there_from_its_start_and_its_curve_grows_with_each_epoch(search, out, client, eager):
    seen = {}

    def look(record):  # before the tracker hears of this epoch
        if (label(record), record.state) == ("trial 2", "running") and record.epochs:
            [run] = runs_of_trial(client, 2)
            assert (run.info.status, run.data.params["lr"]) == ("RUNNING", str(record.params["lr"]))
            seen[record.epochs] = len(losses(client, run.info.run_id))

    result = search(out, Spy(look), trials=3)
    assert seen == {1: 0, 2: 1, 3: 2, 4: 3, 5: 4, 6: 5}
    assert losses(client, result.trials[2].run_id) == recorded_losses(out, 2)


def test_quick_epochs_cost_no_calls(search, out, monkeypatch):
    calls, log_batch = [], MlflowClient.log_batch

    def count(client, run_id, *batch):
        calls.append(run_id)
        log_batch(client, run_id, *batch)

    monkeypatch.setattr("pretune.training.workers.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(tracker, "CURVE_SECONDS", 600)
    monkeypatch.setattr(MlflowClient, "log_batch", count)
    result = search(out, trials=3)
    assert calls.count(result.trials[2].run_id) in (2, 3)  # its start, its end, and any winner's mark


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_trial_that_broke_off_goes_on_in_its_run_and_doubles_no_point(search, out, client, eager, is_killed):
    break_off(search, out, is_killed=is_killed)
    [before] = runs_of_trial(client, 2)
    assert statuses(client) == {"FINISHED", "RUNNING" if is_killed else "KILLED"}
    assert before.data.tags["pretune.state"] == ("running" if is_killed else "interrupted")
    assert len(losses(client, before.info.run_id)) == (4 if is_killed else 5)

    search(out, trials=3)
    [after] = runs_of_trial(client, 2)
    assert (after.info.run_id, statuses(client)) == (before.info.run_id, {"FINISHED"})
    assert "interrupted" not in after.info.run_name
    assert [step for step, _ in losses(client, after.info.run_id)] == ALL_EPOCHS


def test_a_trial_that_starts_over_with_other_values_keeps_none_of_the_old(search, out, client, eager, monkeypatch):
    break_off(search, out, is_killed=True)
    [before] = runs_of_trial(client, 2)
    (out / "trials/0002/checkpoint-4.pt").write_bytes(b"damaged")
    report = driver.SearchQueue.report

    def on_other_hardware(queue, run, news):
        report(queue, run, replace(news, point=replace(news.point, loss=news.point.loss + 1e-6)))

    monkeypatch.setattr(driver.SearchQueue, "report", on_other_hardware)
    search(out, trials=3)
    [after] = runs_of_trial(client, 2)
    assert after.info.run_id != before.info.run_id
    assert losses(client, after.info.run_id) == recorded_losses(out, 2)


def test_a_new_round_stops_what_a_kill_left_running_in_the_one_before(search, out, client, eager):
    break_off(search, out, is_killed=True)
    earlier = Search.open(out)
    later = Search(earlier.folder.next_round(), replace(earlier.manifest, search_id="later"), [])
    tracker = SearchTracker(connect(folder_uri(out)), later)
    tracker.parent.begin()
    assert [run.info.run_id for run in client.search_runs(["1"], "status = 'RUNNING'")] == [tracker.run_id]


def test_an_outage_in_the_middle_of_a_trial_stops_nothing_and_doubles_nothing(search, out, client, eager, monkeypatch):
    log_batch, is_down = MlflowClient.log_batch, []

    def unanswered(*arguments):
        log_batch(*arguments)
        if any(is_down):
            raise ConnectionError("timed out")

    def switch(record):
        is_down[:] = [record.epochs in (2, 3)]

    monkeypatch.setattr(tracker, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(tracker, "_PAUSE_FACTOR", 0)
    monkeypatch.setattr(MlflowClient, "log_batch", unanswered)
    search(out, spy := Spy(switch), trials=3)
    assert sum("failed (timed out)" in note for note in spy.notes) == 1
    [run] = runs_of_trial(client, 2)
    assert (losses(client, run.info.run_id), statuses(client)) == (recorded_losses(out, 2), {"FINISHED"})


def test_a_run_that_the_user_deletes_while_it_trains_stays_deleted(search, out, client, eager):
    def delete(run):
        if (label(run), run.epochs) == ("trial 2", 2):
            client.delete_run(runs_of_trial(client, 2)[0].info.run_id)

    search(out, spy := Spy(delete), trials=3)
    assert runs_of_trial(client, 2) == []
    assert not any("MLflow" in note for note in spy.notes)


def test_a_trial_whose_folder_was_deleted_is_listed_once(search, ended, out, client):
    shutil.rmtree(out / "trials/0001")
    again = search(out)
    assert [run.info.run_id for run in runs_of_trial(client, 1)] == [again.trials[1].run_id]
    assert again.trials[1].run_id != ended.trials[1].run_id


def test_the_winner_alone_is_marked_and_the_mark_moves(search, ended, out, client):
    def marked():
        named = [run for run in client.search_runs(["1"]) if run.info.run_name.startswith("★ winner: ")]
        tagged = client.search_runs(["1"], "tags.`pretune.is_winner` = 'true'")
        return [run.info.run_id for run in named + tagged]

    assert marked() == [ended.winner.run_id] * 2
    confirmed = search(out, confirm={"top": 1, "seeds": 2})
    assert confirmed.winner.role == "confirmation"
    assert marked() == [confirmed.winner.run_id] * 2


@pytest.mark.parametrize("fate", ["kept", "deleted", "purged"])
def test_ui_logs_no_child_again_and_keeps_the_end_time_whatever_became_of_the_parent(ended, out, client, fate):
    before = client.get_run(ended.run_id).info
    if fate == "deleted":
        client.delete_run(ended.run_id)
    if fate == "purged":
        with closing(sqlite3.connect(out / "mlflow.db")) as database, database:
            database.execute("DELETE FROM runs WHERE run_uuid = ?", (ended.run_id,))
    ui.prepare(out, pytest.fail)
    [parent] = client.search_runs(["1"], "tags.`pretune.role` = 'search'")
    assert (parent.info.status, parent.info.end_time) == ("FINISHED", before.end_time)
    assert (parent.info.run_id == ended.run_id) == (fate != "purged")
    others = client.search_runs(["1"], "tags.`pretune.role` != 'search'")
    parents = {run.info.run_id: run.data.tags["mlflow.parentRunId"] for run in others}
    assert parents == {run.run_id: parent.info.run_id for run in ended.trials + ended.baselines}


def test_ui_leaves_a_running_search_alone_and_ends_the_runs_of_a_killed_one(search, out, client, eager):
    break_off(search, out, is_killed=True)
    with SearchFolder(out).locked():
        ui.prepare(out, pytest.fail)
    assert statuses(client) == {"FINISHED", "RUNNING"}
    ui.prepare(out, pytest.fail)
    assert statuses(client) == {"FINISHED", "KILLED"}


def test_ui_says_when_a_running_search_logs_elsewhere(out, monkeypatch):
    (out / "mlflow.db").unlink()
    monkeypatch.setattr(ui, "OPENING_SECONDS", 0)
    with SearchFolder(out).locked(), pytest.raises(InputError, match="is running, but not logging there"):
        ui.prepare(out, print)
    assert not (out / "mlflow.db").exists()


def test_a_view_is_sorted_by_the_objective(search, tmp_path):
    result = search(tmp_path, trials=1, epochs=1, objective="new")
    views = [View.of_search(Search.open(tmp_path), result.run_id), View.of_store(connect(result.tracking_uri))]
    assert [view.rows["orderByKey"] for view in views] == ["metrics.`val/new`"] * 2


def test_status_follows_a_trial_that_is_too_large_for_checkpoints(search, out, monkeypatch):
    monkeypatch.setattr(Runner, "_is_checkpoint_due", False)
    monkeypatch.setattr("pretune.search.queue.RECORD_SECONDS", -1)
    seen = []
    search(out, Spy(lambda run: label(run) == "trial 2" and seen.append(len(recorded_losses(out, 2)))), trials=3)
    assert seen == [0, 1, 2, 3, 4, 5, 5, 6]


def test_the_parent_and_the_winner_say_why_it_won_and_a_users_description_stays(search, ended, out, client):
    def description(run_id):
        return client.get_run(run_id).data.tags.get("mlflow.note.content")

    assert description(ended.run_id) == description(ended.winner.run_id)
    assert f"unconfirmed: trial {ended.winner.number}" in description(ended.run_id)
    client.set_tag(ended.run_id, "mlflow.note.content", "Mine")
    confirmed = search(out, confirm={"top": 1, "seeds": 2})
    assert (description(ended.run_id), description(ended.winner.run_id)) == ("Mine", "")
    assert "best mean over several seeds wins" in description(confirmed.winner.run_id)


def test_without_an_artifact_store_the_metrics_arrive_and_the_files_follow_on_a_resume(search, tmp_path):
    (tmp_path / "mlflow-artifacts").write_text("a file in the folder's place")
    result = search(tmp_path, spy := Spy(), epochs=2)
    client, runs = MlflowClient(result.tracking_uri), children(result)
    assert {(run.info.status, "test/h" in run.data.metrics) for run in runs} == {("FINISHED", True)}
    assert "best/val/h" in client.get_run(result.run_id).data.metrics
    assert f"The prompts of {len(runs)} runs are only in the folder" in spy.notes[-1]

    (tmp_path / "mlflow-artifacts").unlink()
    search(tmp_path, spy := Spy(), epochs=2)
    assert {file.path for run in runs for file in client.list_artifacts(run.info.run_id)} == {"prompt.safetensors"}
    assert {file.path for file in client.list_artifacts(result.run_id)} == {"search.yaml", "spaces"}
    assert client.search_runs(["1"], "tags.`pretune.lacks_files` = 'true'") == []
    assert not any("MLflow" in note for note in spy.notes)


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda _: b"text" * 99, lambda whole: whole[:50_000].ljust(len(whole), b"x")]
)
def test_a_damaged_store_is_set_aside_and_made_again(search, tmp_path, ended, damage):
    out = shutil.copytree(ended.out, tmp_path / "out")
    (out / "mlflow.db").write_bytes(damaged := damage((out / "mlflow.db").read_bytes()))
    result = search(out, spy := Spy())
    assert (spy.started, len(children(result))) == ([], len(children(ended)))
    assert (out / "mlflow.db.damaged-1").read_bytes() == damaged


@pytest.mark.usefixtures("in_process")
def test_mlflows_variables_name_the_store_and_the_experiment_in_which_a_search_then_stays(
    cli, out, images, tmp_path, monkeypatch
):
    def experiment(*flags):
        done = cli("search", "--out", out, "--data", images, "--json", *flags)
        result = json.loads(done.stdout)
        client = MlflowClient(result["tracking_uri"])
        name = client.get_experiment(client.get_run(result["run_id"]).info.experiment_id).name
        assert f"Runs go to MLflow at {result['tracking_uri']}, in the experiment '{name}'" in done.stderr
        return Path(result["tracking_uri"]).name, name

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/team.db")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "birds")
    assert experiment() == ("team.db", "birds")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "fish")
    assert experiment() == ("team.db", "birds")
    assert experiment("--experiment", "owls") == ("team.db", "owls")
    assert "not logged" not in cli("report", out).stderr
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "./mlruns")
    assert experiment() == ("mlflow.db", "pretune")
