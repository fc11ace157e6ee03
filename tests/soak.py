"""Kill one search again and again at seeded random moments, and check that it ends as an undisturbed one does.

python tests/soak.py [--kills 30] [--seed 0]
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

from pretune.tracking.store import connect

SIGNALS = (signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
# What the search last printed, and the most seconds from there to the signal.
ENCODING, MLFLOW, RAY = ("Encoding images", 0.3), ("Opening MLflow", 3), ("Starting Ray", 8)
TRIALS, CONFIRMING = (r"\] trial \d+ (complete|pruned)", 4), (r"(?s)Confirming the leaders.*complete", 0.3)
ROLES = ("baselines", "trials", "confirmations")


def finished(out):
    """Return the files of every run that has ended."""
    runs = [file.parent for file in out.glob("*/*/record.json") if json.loads(file.read_text())["state"] != "running"]
    return {file: file.read_bytes() for run in runs for file in run.glob("[rp]*")}


def essence(result):
    runs = [run for role in ROLES for run in result[role]]
    return [(run["state"], run["params"], run["epochs"], run["test"], checksum(run["prompt"])) for run in runs]


def audit(result, trials):
    """Check that MLflow has each run once, with its prompt, and that the folder holds nothing half done."""
    assert [trial["number"] for trial in result["trials"]] == list(range(trials))
    store, runs = connect(result["tracking_uri"]), [run for role in ROLES for run in result[role]]
    logged = store.client.search_runs([store.experiment_id], f"tags.`mlflow.parentRunId` = '{result['run_id']}'")
    assert sorted(run.info.run_id for run in logged) == sorted(run["run_id"] for run in runs)
    assert store.client.search_runs([store.experiment_id], "attributes.status = 'RUNNING'") == []
    for run in runs:
        losses = store.client.get_metric_history(run["run_id"], "train/loss")
        assert sorted(point.step for point in losses) == list(range(1, run["epochs"] + 1))
        with tempfile.TemporaryDirectory() as folder:
            prompt = Path(store.client.download_artifacts(run["run_id"], "prompt.safetensors", folder)).read_bytes()
        assert prompt == Path(run["prompt"]).read_bytes()
    assert [*Path(result["out"]).rglob("*.partial"), *Path(result["out"]).rglob("checkpoint*")] == []


def soak(home, moments, seed, *, trials, epochs):
    """Return how often each signal met the search while it ran."""
    generator, backbone = random.Random(seed), tiny.write_open_clip(home / "model")
    settings = {"epochs": epochs, "views": 20, "shared": True, "concurrency": 1, "resources.cpu": 1, "confirm": True}
    command = [*PRETUNE, "search", "--space", "encoders", "--data", tiny.write_images(home / "data"), "--json"]
    command += [
        "--backbone",
        backbone,
        "--trials",
        trials,
        *(f"--set={key}={value}" for key, value in settings.items()),
    ]

    def start(name):
        variables = os.environ | {"PRETUNE_CACHE": str(home / name / "cache")}
        return Program([*command, "--out", home / name / "out"], home / name / "log", env=variables)

    kept, hits = {}, Counter()
    for at, (printed, longest) in enumerate(moments):
        number = SIGNALS[at % len(SIGNALS)]
        with start("killed") as search:
            search.awaits(lambda printed=printed: re.search(printed, search.stderr), 1200)
            time.sleep(generator.uniform(0, longest))
            search.process.send_signal(number)
            patience = 120 if search.stderr.endswith("Starting Ray\n") else 30
            search.ends(-number if number == signal.SIGKILL else 130, patience=patience)
        assert "Traceback" not in search.stderr, search.stderr
        before, kept = kept, finished(home / "killed/out")
        assert kept.items() >= before.items()
        hits[number.name] += 1
        print(f"{number.name} after: {search.stderr.splitlines()[-1 - (number != signal.SIGKILL)][:80]}", flush=True)

    with start("killed") as last, start("undisturbed") as reference:
        result, expected = (json.loads(each.ends(0, within=1200).stdout) for each in (last, reference))
    assert finished(home / "killed/out").items() >= kept.items()
    assert essence(result) == essence(expected)
    assert {trial["state"] for trial in result["trials"]} == {"complete", "pruned"}
    audit(result, trials)
    return hits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell makes its background jobs ignore it
    middle = random.Random(arguments.seed).choices([MLFLOW, RAY, TRIALS], [1, 1, 4], k=arguments.kills - 6)
    moments, trials = [ENCODING, ENCODING, MLFLOW, *middle, *[CONFIRMING] * 3], arguments.kills * 5 // 3
    with tempfile.TemporaryDirectory() as home:
        # The long ones save checkpoints.
        hits = soak(Path(home), moments, arguments.seed, trials=trials, epochs=[20, 120])
    print(f"{dict(hits)}: all {trials} trials and the confirmations equal those of an undisturbed search.")


if __name__ == "__main__":
    main()
