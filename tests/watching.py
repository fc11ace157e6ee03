"""What tests see of a search while it runs, and afterwards."""

import psutil
from mlflow import MlflowClient
from safetensors import safe_open

from pretune.observer import Observer
from pretune.store.run import label


class Spy(Observer):
    def __init__(self, act=lambda run: None):
        self.act, self.started, self.notes = act, [], []
        self._running = {}

    def note(self, text):
        self.notes.append(text)

    def update(self, record):
        if record.state == "running" and record is not self._running.get(key := (record.role, record.number)):
            self._running[key] = record
            self.started.append(label(record))
        self.act(record)


def workers():
    return [child for child in psutil.Process().children(recursive=True) if child.name().startswith("ray::Worker")]


def checksum(prompt):
    """It covers all that a prompt file says. The file's bytes differ by the order of its header."""
    with safe_open(prompt, "np") as file:
        return file.metadata()["checksum"]


def story(result):
    return [(trial.number, trial.state, trial.params, trial.epochs, trial.val) for trial in result.trials]


def children(result):
    client = MlflowClient(result.tracking_uri)
    experiment = client.get_run(result.run_id).info.experiment_id
    return client.search_runs([experiment], f"tags.`mlflow.parentRunId` = '{result.run_id}'")
