"""One configuration, trained in this process."""

import time
from dataclasses import replace
from pathlib import Path

from pretune.config.settings import SETTINGS
from pretune.config.spec import Spec
from pretune.errors import InputError, cause_of
from pretune.paths import user_path
from pretune.prompts.methods import configure
from pretune.runs.folder import SearchFolder
from pretune.runs.naming import subject
from pretune.runs.observer import Observer
from pretune.runs.records import Record
from pretune.search.preparation import load_inputs
from pretune.search.results import RunResult
from pretune.tracking.runs import create_run, describe, log_record
from pretune.tracking.store import connect, without_password
from pretune.training.group import TrainerGroup

_UNLOGGED = ("sampler", "asha", "seeds")


def train(spec: Spec, out: Path | None, tracking_uri: str | None, observer: Observer) -> RunResult:
    params = configure(spec.space.fixed)
    folder = SearchFolder(user_path(out or replace(spec, name=params["method"]).default_folder()))
    if folder.manifest():
        raise InputError(f"{folder.path} holds a search, whose best prompt it stands for. Use another --out.")
    store = connect(tracking_uri) if tracking_uri else None
    inputs = load_inputs(spec, observer)
    params, [draw] = inputs.fill(params), spec.settings.draws

    with folder.locked():
        group = TrainerGroup(params, inputs.tasks([draw])[draw], inputs.backbone.text.to(inputs.compute), draw.seed)
        record = Record("train", 0, params, draw.seed, started=time.time(), shots=draw.shots, draw=draw.seed)
        observer.plan([], 1, [])
        while not (record.curve and group.finished):
            observer.update(record)
            record.curve.append(group.advance())
        record.end("complete", products := group.products())
        folder.save(record, products)
        observer.update(record)

    run_id = None
    if store:
        settings = {
            key: value for key, value in spec.identity().items() if key in SETTINGS and not key.startswith(_UNLOGGED)
        }
        try:
            run_id = create_run(store, record, subject(record), {})
            describe(store, run_id, spec.as_document(), inputs.manifest(), settings)
            log_record(store, run_id, record, folder.prompt_path(record))
        except Exception as error:  # whatever MLflow raises, the result must still reach the user
            observer.note(f"MLflow failed ({without_password(cause_of(error))}). The result is safe in {folder.path}.")
    return RunResult.of(record, folder, lambda *_: run_id)
