"""Faults that need no service. The searches share one Ray. `test_kills.py` and `test_cluster.py` have the others."""

import os
import shutil
import signal
import time
from collections import defaultdict
from pathlib import Path

import pytest
import ray
import yaml
from watching import Spy, checksum, children, story, workers

from pretune.cluster.jobs import JobSubmission
from pretune.config.layers import SENT_AS_SHIPPED, shipped_files
from pretune.config.request import load_definition
from pretune.decision.budget import FAILURES_TO_GIVE_UP
from pretune.errors import InputError
from pretune.observer import Observer
from pretune.search import driver
from pretune.store.folder import SearchFolder
from pretune.store.run import label
from pretune.tracking.store import without_password
from pretune.training.workers import CHECKPOINT_SECONDS

pytestmark = [pytest.mark.faults, pytest.mark.usefixtures("module_ray")]

GREEDY = """
import pretune, torch

def build(width, gigabytes):
    layer = torch.nn.Linear(width, width)
    layer.register_forward_hook(lambda *_: torch.empty(layer.training * gigabytes * 10**9).tolist() or None)
    return layer

pretune.register_encoder("greedy", build, {"gigabytes": 0})
"""


@pytest.fixture(scope="module")
def run(clip_name, images, tracking_uri):
    small = {"data": images, "backbone": clip_name, "epochs": 12, "views": 2, "trials": 4, "concurrency": 1}
    small |= {"sampler": "random", "asha": False, "resources.cpu": 1, "encoder": "transformer", "dropout": 0.2}
    small |= {"shared": True, "layers": 1}  # so that checkpoints are small, and come often

    def run(out, observer=None, **overrides):
        return driver.search(load_definition("pre", small | overrides), out, tracking_uri, observer or Observer())

    return run


@pytest.fixture(scope="module")
def undisturbed(module_ray, run, tmp_path_factory):
    return run(tmp_path_factory.mktemp("undisturbed"))


def prompts(result):
    return [checksum(trial.prompt) for trial in result.trials]


def test_a_trial_is_the_same_alone_and_beside_others(run, undisturbed, tmp_path):
    idle = {"resources.gpu": 0.25}  # without a real GPU
    beside = run(tmp_path, concurrency=2, share_passes="none", **idle)
    assert prompts(beside) == prompts(undisturbed)


@pytest.mark.usefixtures("in_step")
def test_a_trial_goes_on_from_its_checkpoint_after_its_workers_death_and_after_ctrl_c(run, undisturbed, tmp_path):
    epochs = {"trial 1": [], "trial 2": []}

    def disturb(record):
        if record.state != "running" or (seen := epochs.get(label(record))) is None:
            return
        seen.append(record.epochs)
        if seen == [0, 1, 2]:
            time.sleep(CHECKPOINT_SECONDS)
        elif seen == [*range(6)] and label(record) == "trial 1":
            for worker in workers():
                worker.kill()
        elif seen == [*range(6)]:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, spy := Spy(disturb))
    assert [file.parent.name for file in tmp_path.rglob("checkpoint*")] == ["0002"]
    result = run(tmp_path, Spy(disturb))

    assert any(note.startswith("trial 1 goes on from epoch") for note in spy.notes)
    assert [(seen.count(1), seen[-1]) for seen in epochs.values()] == [(1, 12)] * 2
    assert len(epochs["trial 2"]) == len({*epochs["trial 2"]}) + 1  # its second start, and no epoch twice
    assert prompts(result) == prompts(undisturbed)
    ours, theirs = (SearchFolder(Path(each.out)).runs() for each in (result, undisturbed))
    assert [record.curve for record in ours] == [record.curve for record in theirs]
    assert len(children(result)) == len(ours)
    assert not [*tmp_path.rglob("checkpoint*")]


@pytest.mark.usefixtures("in_step")
def test_trials_that_share_a_worker_go_on_from_their_own_checkpoints(run, undisturbed, tmp_path):
    epochs = defaultdict(list)

    def disturb(record):
        if record.state == "running":
            epochs[label(record)].append(record.epochs)
        if label(record) == "trial 3" and epochs["trial 3"] == [0, 1, 2]:
            time.sleep(CHECKPOINT_SECONDS)
        elif label(record) == "trial 3" and epochs["trial 3"] == [*range(6)]:
            for worker in workers():
                worker.kill()

    result = run(tmp_path, spy := Spy(disturb), concurrency=4, **{"resources.cpu": ray.cluster_resources()["CPU"]})
    assert sum("goes on from epoch" in note for note in spy.notes) == 4
    assert [(epochs[f"trial {number}"].count(1), epochs[f"trial {number}"][-1]) for number in range(4)] == [(1, 12)] * 4
    ours, theirs = (SearchFolder(Path(each.out)).runs() for each in (result, undisturbed))
    assert [[point.loss for point in run.curve] for run in ours[1:]] == [
        pytest.approx([point.loss for point in run.curve], rel=0.02) for run in theirs[1:]
    ]
    assert len(children(result)) == len(ours)


def test_a_damaged_checkpoint_only_costs_time(run, undisturbed, tmp_path):
    folder = SearchFolder(shutil.copytree(undisturbed.out, tmp_path / "out"))
    record = folder.runs()[-1]
    record.state, record.results, record.curve = "running", {}, record.curve[:5]
    folder.save_checkpoint(record, b"not a checkpoint")
    assert story(run(folder.path, spy := Spy())) == story(undisturbed)
    assert any("checkpoint cannot be loaded" in note for note in spy.notes)
    assert folder.runs()[-1].curve == SearchFolder(Path(undisturbed.out)).runs()[-1].curve


def test_a_trial_out_of_memory_fails_alone_and_only_failures_end_a_search_early(run, tmp_path):
    (tmp_path / "greedy.py").write_text(GREEDY)
    greedy = {"plugins": [str(tmp_path / "greedy.py")], "encoder": "greedy", "epochs": 2}
    greedy |= dict.fromkeys(["dropout", "layers"])
    fixed = {"context_length": 4, "shared": True, "residual": True, "lr": 0.01}
    result = run(tmp_path / "one", **greedy, **fixed, gigabytes=[0, 10**6])
    assert {trial.params["gigabytes"]: trial.error for trial in result.trials} == {
        0: None,
        10**6: "It ran out of memory. Lower concurrency or batch_size, or raise resources.",
    }

    hopeless = run(tmp_path / "all", lr={"low": 1e30, "high": 1e31}, trials=50)
    assert (len(hopeless.trials), hopeless.finished) == (FAILURES_TO_GIVE_UP, False)


def test_a_worker_that_cannot_start_stops_the_search_and_uses_up_no_trial(run, tmp_path):
    source = f"import os, pretune\nif os.getpid() != {os.getpid()}: import absent_library\n"
    (tmp_path / "here.py").write_text(source + "import torch\npretune.register_encoder('here', torch.nn.Identity)")
    with pytest.raises(ChildProcessError, match=r"could not start.*absent_library"):
        run(tmp_path / "out", plugins=[str(tmp_path / "here.py")])
    assert [record.state for record in SearchFolder(tmp_path / "out").runs()] == ["running"]


def test_under_device_cuda_a_worker_without_a_card_stops_the_search(run, tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "announce_device", lambda *_: None)
    monkeypatch.setattr("pretune.cluster.executor.gpu_fault", lambda: None)
    with pytest.raises(ChildProcessError, match=r"A worker on .* cannot use cuda"):
        run(tmp_path, device="cuda")
    assert [record.state for record in SearchFolder(tmp_path).runs()] == ["running"]


def test_a_machine_with_several_cards_encodes_on_its_workers(run, tmp_path, monkeypatch):
    monkeypatch.setenv("PRETUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("pretune.cluster.executor.local_cards", lambda: 2)
    monkeypatch.setattr("pretune.features.reader.Reader.encode", lambda *_: pytest.fail("The driver encodes"))
    assert run(tmp_path / "out", trials=1, epochs=2).finished


def test_storage_alone_brings_a_search_back_and_admits_one_driver(run, undisturbed, tmp_path):
    first, second, storage = tmp_path / "head/search", tmp_path / "other head/search", str(tmp_path / "storage")

    def take_over(record):
        if (label(record), record.epochs) == ("trial 2", 1):
            run(second, storage=storage, time_limit="0.001s")

    with pytest.raises(InputError, match="Another pretune has taken over"):
        run(first, Spy(take_over), storage=storage)
    shutil.rmtree(first)
    shutil.rmtree(second)
    with pytest.raises(InputError, match="views: was 2, is now 3"):
        run(first, storage=storage, views=3)

    result = run(first, spy := Spy(), storage=storage)
    assert spy.started == ["trial 2", "trial 3"]
    assert prompts(result) == prompts(undisturbed)
    assert SearchFolder(Path(storage, "search")).runs() == SearchFolder(first).runs()
    assert sorted(run.info.status for run in children(result)) == ["FINISHED"] * 6

    with pytest.raises(InputError, match="hold different searches"):
        run(shutil.copytree(undisturbed.out, second), storage=storage)


@pytest.mark.parametrize("file", shipped_files().values(), ids=lambda file: file.stem)
def test_a_submitted_file_is_the_same_search_without_what_it_extends(file, tmp_path):
    definition = load_definition(file, {}, here=False)
    JobSubmission.of(definition, None, None, []).runtime_env(tmp_path)
    sent = tmp_path / file.name
    assert [yaml.safe_load(each.read_text()).get("extends") for each in (sent, tmp_path / SENT_AS_SHIPPED)] == [
        SENT_AS_SHIPPED,
        None,
    ]
    again = load_definition(sent, {}, here=False)
    assert (again.settings, again.space, again.default_folder()) == (
        definition.settings,
        definition.space,
        definition.default_folder(),
    )


def test_only_the_secrets_that_a_search_needs_are_sent_and_none_in_its_command(monkeypatch):
    for name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "MLFLOW_TRACKING_TOKEN", "OTHER"):
        monkeypatch.setenv(name, "secret")
    local = load_definition("pre", {"backbone": "local-dir:~/weights", "storage": "~/kept"}, here=False)
    assert (local.settings.backbone, local.settings.storage) == ("local-dir:~/weights", "~/kept")
    assert JobSubmission.of(local, None, None, ["A=b=c"]).variables == {"A": "b=c"}
    definition = load_definition("pre", {"storage": "s3://bucket"})
    submission = JobSubmission.of(definition, None, "http://me:secret@host", [])
    assert submission.variables.keys() >= {"AWS_SECRET_ACCESS_KEY", "MLFLOW_TRACKING_TOKEN"}
    assert not submission.variables.keys() & {"HF_TOKEN", "OTHER"}
    assert "secret" not in submission.command


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("postgresql://me:ab/c@d@db/mlflow", "postgresql://me@db/mlflow"),
        ("postgresql://db/mlflow?user=me&password=secret&a=b", "postgresql://db/mlflow?user=me&password=&a=b"),
        ("http://host:5000/path", "http://host:5000/path"),
    ],
)
def test_a_password_is_never_shown(uri, shown):
    assert without_password(uri) == shown
