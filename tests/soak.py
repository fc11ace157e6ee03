"""Kill one search again and again at seeded random moments, and check that it loses and doubles nothing.

python tests/soak.py [--kills 30] [--seed 0] [--shared]

It must end as an undisturbed search does. With --shared, four trials share passes and the space is edited between
kills. Results then depend on rounding and order, so they are compared only with what the search had already saved.
"""

import argparse
import json
import os
import random
import re
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import tiny
from processes import PRETUNE, Program
from watching import checksum

from pretune.store.folder import SearchFolder
from pretune.tracking.store import connect

SIGNALS = (signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
# What the search last printed, and the most seconds from there to the signal.
ENCODING, MLFLOW, RAY = ("Encoding images", 0.3), ("Opening MLflow", 3), ("Starting Ray", 8)
TRIALS, CONFIRMING = (r"\] trial \d+ (complete|pruned)", 4), (r"(?s)Confirming the leaders.*complete", 0.3)
ROLES = ("baselines", "trials", "confirmations", "ensembles")
# The space as shipped, with a range widened and a choice narrowed, and with one more parameter.
EDITS = ({}, {"lr": "{low: 1e-4, high: 0.2, log: true}", "context_length": [4, 8]}, {"batch_size": [12, 32]})


def finished(out):
    """Return the files of every run that has ended."""
    runs = [file.parent for file in out.glob("*/*/record.json") if json.loads(file.read_text())["state"] != "running"]
    return {file: file.read_bytes() for run in runs for file in run.glob("[rp]*")}


def essence(result):
    runs = [run for role in ROLES for run in result[role]]
    return [(run["state"], run["params"], run["epochs"], run["test"], checksum(run["prompt"])) for run in runs]


def audit(result, trials):
    """Check that MLflow has each run once, and that the folder holds nothing half done."""
    assert [trial["number"] for trial in result["trials"]] == list(range(trials))
    store, runs = connect(result["tracking_uri"]), [run for role in ROLES for run in result[role]]
    logged = store.client.search_runs([store.experiment_id], f"tags.`mlflow.parentRunId` = '{result['run_id']}'")
    assert sorted(run.info.run_id for run in logged) == sorted(run["run_id"] for run in runs)
    assert store.client.search_runs([store.experiment_id], "attributes.status = 'RUNNING'") == []
    metrics = {run.info.run_id: run.data.metrics for run in logged}
    curves = {(record.role, record.number): record.curve for record in SearchFolder(Path(result["out"])).runs()}
    for run in runs:
        _audit_run(store.client, run, metrics[run["run_id"]], curves[run["role"], run["number"]])
    assert [*Path(result["out"]).rglob("*.partial"), *Path(result["out"]).rglob("checkpoint*")] == []


def _audit_run(client, run, metrics, curve):
    """It has its scores, its prompt, and each point once."""
    scores = {f"{split}/{name}": value for split in ("val", "test") for name, value in run[split].items()}
    assert {name: metrics.get(name) for name in scores} == scores
    histories = {name: client.get_metric_history(run["run_id"], name) for name in metrics}
    for name, history in histories.items():
        assert len({point.step for point in history}) == len(history), name
    losses = {point.step: point.value for point in histories.get("train/loss", [])}
    assert sorted(losses) == list(range(1, run["epochs"] + 1))
    assert losses == {point.epoch: point.loss for point in curve if point.loss is not None}
    with tempfile.TemporaryDirectory() as folder:
        prompt = Path(client.download_artifacts(run["run_id"], "prompt.safetensors", folder)).read_bytes()
    assert prompt == Path(run["prompt"]).read_bytes()


class Soak:
    """One search, and what the kills have left of it."""

    def __init__(self, home, seed, settings, variables=None):
        self._home, self._generator = home, random.Random(seed)
        self._settings = {"views": 20, "shared": True, "resources.cpu": 1} | settings
        self._variables = os.environ | (variables or {})
        self._command = [*PRETUNE, "search", "--space", "pre", "--data", tiny.write_images(home / "data")]
        self._command += ["--backbone", tiny.write_open_clip(home / "model"), "--json"]
        self._out, self._kept = home / "killed/out", {}
        self.signals = Counter()
        self.cut_short = []
        """How many runs were training at each kill."""

    def start(self, name, edit=None):
        settings = [f"--set={key}={value}" for key, value in (self._settings | (edit or {})).items()]
        variables = self._variables | {"PRETUNE_CACHE": str(self._home / name / "cache")}
        command = [*self._command, *settings, "--out", self._home / name / "out"]
        return Program(command, self._home / name / "log", env=variables)

    def kill_at(self, moment, edit=None):
        printed, longest = moment
        number = SIGNALS[self.signals.total() % len(SIGNALS)]
        with self.start("killed", edit) as search:
            search.awaits(lambda: re.search(printed, search.stderr), 1200)
            time.sleep(self._generator.uniform(0, longest))
            search.process.send_signal(number)
            patience = 120 if search.stderr.endswith("Starting Ray\n") else 30
            search.ends(-number if number == signal.SIGKILL else 130, patience=patience)
        assert "Traceback" not in search.stderr, search.stderr
        self._check_kept()
        self.signals[number.name] += 1
        self.cut_short.append(sum(run.state == "running" for run in SearchFolder(self._out).runs()))
        print(f"{number.name} after: {search.stderr.splitlines()[-1 - (number != signal.SIGKILL)][:80]}", flush=True)

    def finish(self, edit=None):
        with self.start("killed", edit) as search:
            result = json.loads(search.ends(0, within=1200).stdout)
        self._check_kept()
        assert {trial["state"] for trial in result["trials"]} == {"complete", "pruned"}
        audit(result, self._settings["trials"])
        return result

    def _check_kept(self):
        before, self._kept = self._kept, finished(self._out)
        assert self._kept.items() >= before.items()


def exact_soak(home, moments, seed, **settings):
    soak = Soak(home, seed, {"concurrency": 1, "confirm": True} | settings)
    for moment in moments:
        soak.kill_at(moment)
    with soak.start("undisturbed") as reference:
        result = soak.finish()
        expected = json.loads(reference.ends(0, within=1200).stdout)
    assert essence(result) == essence(expected)
    return soak, result


def shared_soak(home, moments, seed, **settings):
    """Ray gets one core, so that runs that train at once must share a worker. Every second start is an edit."""
    soak = Soak(home, seed, {"concurrency": 4, "share_passes": "all"} | settings, {"SLURM_CPUS_ON_NODE": "1"})
    *edits, last_edit = (EDITS[(start + 1) // 2 % len(EDITS)] for start in range(len(moments) + 1))
    for moment, edit in zip(moments, edits, strict=True):
        soak.kill_at(moment, edit)
    result = soak.finish(last_edit)
    assert max(soak.cut_short) > 1, "No kill met a shared pass"
    assert len({trial["space"] for trial in result["trials"]}) > 1, "No trial began after an edit"
    return soak, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shared", action="store_true")
    arguments = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell makes its background jobs ignore it
    os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
    if arguments.shared:
        run, trials = shared_soak, arguments.kills * 10
        first, last = [TRIALS], [CONFIRMING]
    else:
        run, trials = exact_soak, arguments.kills * 5 // 3
        first, last = [ENCODING, ENCODING, MLFLOW], [CONFIRMING] * 3
    others = arguments.kills - len(first) - len(last)
    middle = random.Random(arguments.seed).choices([MLFLOW, RAY, TRIALS], [1, 1, 4], k=others)
    settings = {"trials": trials, "confirm": True, "epochs": [20, 120]}  # the long ones save checkpoints
    with tempfile.TemporaryDirectory() as home:
        soak, result = run(Path(home), [*first, *middle, *last], arguments.seed, **settings)
    runs = [each for role in ROLES for each in result[role]]
    print(f"Signals: {dict(soak.signals)}. Runs cut short by each: {soak.cut_short}.")
    print(f"Trials by version of the space: {dict(Counter(trial['space'] for trial in result['trials']))}.")
    print(f"None of {len(runs)} runs and {sum(each['epochs'] for each in runs)} epochs was lost or doubled.")


if __name__ == "__main__":
    main()
