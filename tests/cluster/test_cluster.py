"""A head and two workers as separate Ray nodes, with MLflow on PostgreSQL and S3."""

import json
import os
import re
import shutil
import signal
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
from processes import PRETUNE, Program, until
from services import Cluster, MlflowServer, require_loopback_only, start_postgres, start_s3
from soak import ROLES, audit, essence, finished

from pretune.config.request import load_definition
from pretune.decision.search import Search
from pretune.observer import Observer
from pretune.search import driver
from pretune.search.views import RunResult
from pretune.tracking.parent import find_parent
from pretune.tracking.runs import find_runs
from pretune.tracking.store import connect

pytestmark = pytest.mark.cluster

# It leaves a mark on each node that trains it, and is slow until the test allows otherwise.
PLUGIN = """
import os, pathlib, time
import pretune, torch

MARKS = pathlib.Path({marks!r})

class Marking(torch.nn.Linear):
    def forward(self, x):
        if self.training and (node := os.environ.get("NODE")):
            (MARKS / node).write_text(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
            time.sleep(0 if (MARKS / "hurry").exists() else 0.25)
        return super().forward(x)

pretune.register_encoder("marking", lambda width: Marking(width, width))
"""
LOSS = """
import os, pathlib
import pretune

class Spread(pretune.Part):
    name = "my_spread"

    def loss(self, output, batch):
        if (node := os.environ.get("NODE", "head")) != "head":
            pathlib.Path({marks!r}, node).touch()
        return (output.text @ output.text.mT).mean()
"""
BASE = "extends: pre\nplugins: [marking.py]\nviews: 20\nparameters: {encoder: marking, epochs: 20, shared: true}"


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    require_loopback_only()
    home = tmp_path_factory.mktemp("services")
    with ExitStack() as stack:
        aws = start_s3(stack, home, ["artifacts", "searches"])
        mlflow = MlflowServer(home, start_postgres(stack, home), "s3://artifacts", aws)
        stack.enter_context(mlflow.start())
        yield SimpleNamespace(aws=aws, mlflow=mlflow.url)


@pytest.fixture
def user(tmp_path):
    """Someone whose images, model and results no worker can read."""
    require_loopback_only()
    disk, marks = tmp_path / "disk", tmp_path / "marks"
    for folder in (disk / "tmp", marks):
        folder.mkdir(parents=True)
    (disk / "marking.py").write_text(PLUGIN.format(marks=str(marks)))
    (disk / "base.yaml").write_text(BASE)
    (disk / "my search.yaml").write_text("extends: base.yaml\nsampler: random\nasha: false\ntrials: 8")
    search = ["--space", "my search.yaml", "--data", tiny.write_images(disk / "data")]
    search += ["--backbone", tiny.write_open_clip(disk / "model"), "--set", "resources.cpu=1"]
    with ExitStack() as stack:
        programs = []

        def start(*arguments, **variables):
            variables = os.environ | {"TMPDIR": str(disk / "tmp"), "HOME": str(disk)} | variables
            log = tmp_path / f"{len(programs)}.log"
            programs.append(stack.enter_context(Program([*PRETUNE, *arguments], log, env=variables, cwd=disk)))
            return programs[-1]

        def cluster(name):
            made = stack.enter_context(Cluster(tmp_path / name, [disk]))
            made.start_head()
            return made

        yield SimpleNamespace(start=start, cluster=cluster, search=search, disk=disk, marks=marks)


def as_left(out, tracking_uri):
    """Return a search's result. Running the search again for it would send MLflow whatever it lacks."""
    search, store = Search.open(out), connect(tracking_uri)
    parent_id = find_parent(store, search.manifest).info.run_id
    children = find_runs(store, f"tags.`mlflow.parentRunId` = '{parent_id}'")
    ids = {(run.data.tags["pretune.role"], int(run.data.tags["pretune.number"])): run.info.run_id for run in children}
    result = {"out": out, "tracking_uri": tracking_uri, "run_id": parent_id} | {role: [] for role in ROLES}
    for record in search.runs:
        run = RunResult.of(record, search.folder, lambda each, _: ids[each.role, each.number])
        result[f"{record.role}s"].append(asdict(run))
    return result


def test_a_job_uses_both_workers_and_survives_a_stop_and_the_loss_of_its_head(user, services, monkeypatch):
    def submit(cluster, *more):
        tracking = services.mlflow.replace("://", "://me:secret-password@")
        options = ["--address", cluster.url, "--tracking-uri", tracking, "--set", "storage=s3://searches/mine"]
        return user.start("submit", *user.search, *options, *more, **cluster.variables | services.aws)

    def ask(*arguments, status=0, **variables):
        return user.start(*arguments, "--address", first.url, **first.variables | variables).ends(status)

    first = user.cluster("first")
    for name in "ab":
        first.add_worker(name, cpus=1, gpus=1)
    job = json.loads(submit(first, "--detach", "--json", "--set", "resources.gpu=0.5").ends(0).stdout)
    out = first.home / job["out"]
    follower = user.start("status", job["id"], "--follow", "--address", first.url, **first.variables)
    follower.awaits(lambda: all("Extractor" in " ".join(first.nodes[name].names()) for name in "ab"))
    follower.awaits(lambda: len([*user.marks.iterdir()]) == 2 and re.search(r"trial \d complete", follower.stderr))
    assert [(user.marks / name).read_text() for name in "ab"] == ["0", "0"]

    assert re.search(f"{job['id']} +running", ask("status").stdout)
    assert "refused this machine" in ask("status", status=2, RAY_AUTH_TOKEN="wrong").stderr
    assert "has no search 'typo'" in ask("stop", "typo", status=2).stderr
    assert json.loads(ask("stop", job["id"], "--json").stdout)["state"] == "stopped"
    assert "Interrupted. Finished trials are saved" in follower.ends(130).stderr
    store = connect(services.mlflow)
    assert store.client.search_runs([store.experiment_id], "attributes.status = 'RUNNING'") == []
    until(lambda: not any("Worker" in each for name in "ab" for each in first.nodes[name].names()))

    again = submit(first, "--set", "resources.gpu=0.5")
    again.awaits(lambda: re.search(r"trial \d complete", again.stderr))
    written = [file for home in (first.home, first.logs) for file in home.rglob("*") if file.is_file()]
    for secret in ("secret-password", services.aws["AWS_SECRET_ACCESS_KEY"], first.variables["RAY_AUTH_TOKEN"]):
        assert [file for file in written if file.exists() and secret.encode() in file.read_bytes()] == []
    announced = {int(number) for number in re.findall(r"trial (\d) complete", follower.stderr + again.stderr)}
    kept = {file.relative_to(out): content for file, content in finished(out).items()}
    kept = {file: content for file, content in kept.items() if int(file.parent.name) in announced}
    first.close()
    shutil.rmtree(first.home)
    assert "cannot be used" in again.ends(2).stderr

    second = user.cluster("second")
    second.add_worker("c")
    (user.marks / "hurry").touch()
    last = submit(second).ends(0)
    assert "runs were fetched from s3://searches/mine/" in last.stderr
    search = Search.open(second.home / job["out"])
    assert [(run.role, run.state) for run in search.runs][2:] == [("trial", "complete")] * 8
    assert kept
    assert {file: (search.folder.path / file).read_bytes() for file in kept} == kept

    # The same search, with nothing left to run, brings it from S3 to the laptop.
    options = ["--tracking-uri", services.mlflow, "--set", "storage=s3://searches/mine", "--json"]
    result = json.loads(user.start("search", *user.search, *options, **services.aws).ends(0).stdout)
    audit(result, 8)
    assert Search.open(Path(result["out"])).runs == search.runs


def test_a_job_takes_descriptions_a_loss_hidden_states_and_two_backbones_to_another_machine(
    user, services, tracking_uri, in_process, monkeypatch
):
    cluster = user.cluster("cluster")
    cluster.add_worker("a")
    (user.disk / "loss.py").write_text(LOSS.format(marks=str(user.marks)))
    (user.disk / "about.json").write_text(json.dumps({name: [f"A {name} at night."] for name in tiny.CLASSES}))
    backbones = [tiny.write_open_clip(user.disk / f"deep{seed}", seed=seed, vision={"layers": 2}) for seed in (1, 2)]
    parameters = {"method": "coop", "epochs": 2, "my_spread": True, "regularizer": "anchor"}
    parameters |= {"tuning": "lora", "tuning_from": [1, 2]}
    space = {"data": str(user.disk / "data"), "backbone": backbones, "plugins": ["loss.py"], "views": 2, "trials": 2}
    space |= {"descriptions": "about.json", "concurrency": 1, "resources": {"cpu": 1}, "parameters": parameters}
    space["enqueue"] = [{"backbone": name, "tuning_from": layer} for layer, name in enumerate(backbones, 1)]
    (user.disk / "all.yaml").write_text(json.dumps(space))

    # The head's cache and results lie where the worker cannot look.
    options = ["--out", user.disk / "out", "--env", f"PRETUNE_CACHE={user.disk / 'cache'}"]
    options += ["--address", cluster.url, "--tracking-uri", services.mlflow]
    user.start("submit", "--space", "all.yaml", *options, **cluster.variables).ends(0)
    assert [mark.name for mark in user.marks.iterdir()] == ["a"]
    result = as_left(user.disk / "out", services.mlflow)
    audit(result, 2)
    names = ("backbone", "tuning_from", "description_weight", "my_spread")
    trained = [(trial["state"], *(trial["params"][name] for name in names)) for trial in result["trials"]]
    assert trained == [("complete", backbones[0], 1, 0.5, True), ("complete", backbones[1], 2, 0.5, True)]

    monkeypatch.setenv("PRETUNE_CACHE", str(user.disk / "cache"))
    alone = driver.search(load_definition(user.disk / "all.yaml", {}), user.disk / "alone", tracking_uri, Observer())
    assert essence(result) == essence(asdict(alone))

    rows = {"Plain": {"method": "coop"}, "Ours": {"method": "coop", "my_spread": True, "lr": [0.002, 0.02]}}
    table = {key: space[key] for key in ("data", "plugins", "views", "trials", "concurrency", "resources")}
    table |= {"backbone": backbones[0], "seeds": [1, 2], "rows": rows, "parameters": {"epochs": 2}}
    (user.disk / "table.yaml").write_text(json.dumps(table))
    user.start("submit", "--space", "table.yaml", *options, "--out", user.disk / "rows", **cluster.variables).ends(0)
    here = driver.search(load_definition(user.disk / "table.yaml", {}), user.disk / "here", tracking_uri, Observer())
    assert (Search.open(user.disk / "rows").table, [each.runs for each in here.table]) == (here.table, [2, 2])


def test_a_late_worker_gets_trials_and_a_killed_ones_trial_goes_on_elsewhere(user, tracking_uri):
    cluster = user.cluster("cluster")
    cluster.add_worker("a")
    options = [*user.search, "--tracking-uri", tracking_uri, "--json"]
    joining = [*options, "--address", cluster.address]
    greedy = user.start("search", *joining, "--out=greedy", "--set", "resources.cpu=64", **cluster.variables)
    search = user.start("search", *joining, "--out=out", "--set", "batch_size=12", **cluster.variables)
    search.awaits((user.marks / "a").exists)
    assert "Another pretune is using" in user.start("search", *options, "--out=out").ends(2).stderr
    cluster.add_worker("b")
    search.awaits(lambda: (user.marks / "b").exists() and len([*user.disk.glob("out/trials/*/checkpoint*")]) == 2)
    cluster.nodes["b"].kill()
    (user.marks / "hurry").touch()

    result = json.loads(search.ends(0).stdout)
    assert re.search(r"trial \d goes on from epoch [1-9]", search.stderr)
    audit(result, 8)
    alone = user.start("search", *options, "--out=alone", "--set", "batch_size=12", "--set", "concurrency=1")
    assert essence(result) == essence(json.loads(alone.ends(0).stdout))
    assert "A trial asks for 64 cores and 0 GPUs, but the largest node has 1 cores" in greedy.ends(2).stderr
    until(lambda: not any("Worker" in each for each in cluster.nodes["a"].names()))


def test_encoding_and_trials_use_all_four_cards_of_two_nodes(user, tracking_uri, monkeypatch):
    monkeypatch.setenv("PRETUNE_CACHE", str(user.disk / "cache"))  # other tests have encoded these images
    cluster, cards = user.cluster("cluster"), Path(__file__).parents[1] / "cards"
    for name in "ab":
        cluster.add_worker(name, cpus=2, gpus=2, PYTHONPATH=str(cards), CARD_MARKS=str(user.marks))
    options = ["--space", "pre", *user.search[2:6], "--trials", 12, "--set", "epochs=2", "--set", "encoder=mlp"]
    options += ["--set", "precision=float32", "--address", cluster.address, "--tracking-uri", tracking_uri, "--json"]
    result = json.loads(user.start("search", *options, **cluster.variables).ends(0).stdout)
    assert {mark.name for mark in user.marks.iterdir()} == {
        f"{kind} {node} {card}" for kind in ("Extractor", "ResourceTrainable") for node in "ab" for card in "01"
    }
    assert {trial["provenance"]["device"] for trial in result["trials"]} == {"cuda"}


def test_a_large_trials_curve_reaches_a_server_as_it_trains_and_an_interrupt_keeps_every_epoch(user, services):
    large = ["encoder=transformer", "shared=false", "context_length=16", "epochs=5000", "asha=false", "views=1"]
    options = [*user.search[2:6], *(f"--set={each}" for each in large), "--tracking-uri", services.mlflow]
    search = user.start("search", "--space", "pre", *options, "--experiment", "large", "--out", "out", "--trials", 1)
    store = connect(services.mlflow, "large")

    def logged():
        runs = find_runs(store, "metrics.`train/loss` > -1")
        return max((len(store.client.get_metric_history(run.info.run_id, "train/loss")) for run in runs), default=0)

    def recorded():
        return max(Search.open(user.disk / "out").runs, key=lambda run: run.epochs)

    search.awaits(logged)
    first = logged()
    search.awaits(lambda: logged() > first and recorded().epochs > first)
    assert [*user.disk.glob("out/*/*/checkpoint*")] == []
    search.process.send_signal(signal.SIGINT)
    search.ends(130)
    [checkpoint] = user.disk.glob("out/*/*/checkpoint*")
    assert checkpoint.stem == f"checkpoint-{recorded().epochs}" == f"checkpoint-{logged()}"
