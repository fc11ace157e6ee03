"""Results that no change of structure may move. `python tests/pinned.py` prints them, as `stored/pinned.json` has them.

Everything here goes through the public interface, so that it runs on any release.
"""

import json
import os
import shutil
import sys
import tempfile
import warnings
from dataclasses import asdict
from pathlib import Path

import tiny

import pretune

STORED = Path(__file__).parent / "stored"
BUNDLED = f"local-dir:{STORED}/export-v1/model/data/backbone"
SEARCHES = [
    "search-v1",
    "confirmed-v1",
    "grid-v1",
    "plugin-v1",
    "scans-v2",
    "best-v2",
    "classifier-v2",
    "odd-v2",
    "edited-v2",
    "several-v2",
]

_SMALL = {"views": 2, "concurrency": 1, "test_shots": 4, "epochs": 3, "sampler": "random"}
_CONFIRM = {"confirm.top": 2, "confirm.seeds": 2}
# Each command's space, and then its overrides at each start in one folder.
COMMANDS = {
    "extended": ("anchor", [{"trials": 2, "confirm": False}, {"trials": 4, **_CONFIRM}]),
    "edited": ("anchor", [{"trials": 2, **_CONFIRM}, {"trials": 3, "epochs": 4, **_CONFIRM}]),
    "folds": ("anchor", [{"trials": 3, "select_on": "base_folds", **_CONFIRM}]),
    "arms": ("methods", [{"trials": 4, "method": "[coop, kgcoop]", "confirm.seeds": 2}]),
    "grid": ("tables/common", [{"sampler": "grid", "protocol": None, "method": "[coop, pre]", "seeds": "[1, 2]"}]),
    "probes": ("anchor", [{"trials": 2, "base_classes": "all", **_CONFIRM}]),
    "classifier": ("classifier", [{"trials": 2}, {"trials": 6, "total_steps": 3}]),
}
_PLAN = ["role", "number", "state", "seed", "draw", "source", "space", "epochs"]


def stored_results(name):
    """Return the verdict, the winner and the table of runs."""
    search = pretune.load_search(STORED / name)
    winner = asdict(search.winner)
    for key in ("params", "provenance", "row", "members"):  # which a later release spells out further
        winner.pop(key, None)
    for part in winner["datasets"].values():
        part.pop("params", None)
    verdict = asdict(search.verdict)
    assert verdict.pop("ensembles") == []
    for standing in (verdict["best"], *verdict["standings"]):
        del standing["params"]
    frame = search.to_dataframe()
    runs = frame[[column for column in frame if column in _PLAN or column.startswith(("val", "test"))]]
    found = {"finished": search.finished, "winner": winner, "verdict": verdict, "runs": runs.to_csv().splitlines()}
    return json.loads(json.dumps(found).replace(json.dumps(str(STORED))[1:-1], ""))


def runs_of(name, data, backbone, out, tracking_uri):
    """Return what a command ran, in which order of numbers, and with which seeds."""
    space, starts = COMMANDS[name]
    for overrides in starts:
        given = _SMALL | {"data": data, "backbone": backbone} | overrides
        pretune.run_search(space, overrides=given, out=out, tracking_uri=tracking_uri)
    frame = pretune.load_search(out).to_dataframe().query("role != 'ensemble'")  # which came later, and trains nothing
    searched = [column for column in frame if column.rpartition("/")[2] in ("method", "encoder", "head", "regularizer")]
    return frame[[*(column for column in _PLAN if column in frame), *searched]].to_csv(index=False).splitlines()


if __name__ == "__main__":
    from pretune.cluster.executor import RayExecutor
    from pretune.training.workers import InProcessExecutor

    RayExecutor.run = InProcessExecutor(gpu=False).run
    warnings.simplefilter("ignore")
    scratch = Path(tempfile.mkdtemp())
    os.environ["PRETUNE_CACHE"] = str(scratch / "cache")
    images, store = tiny.write_images(scratch / "ten", tiny.TEN_CLASSES), f"sqlite:///{scratch}/mlflow.db"
    commands = {name: runs_of(name, images, BUNDLED, scratch / name, store) for name in COMMANDS}
    json.dump({"stored": {name: stored_results(name) for name in SEARCHES}, "commands": commands}, sys.stdout, indent=1)
    shutil.rmtree(scratch)
