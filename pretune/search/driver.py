"""A whole search, from a spec to its result."""

import math
import time
from functools import partial
from pathlib import Path

import torch

from pretune.data.dataset import PLAIN_TEMPLATE
from pretune.paths import user_path
from pretune.prompts.methods import configure
from pretune.prompts.parameter import Params
from pretune.prompts.sentences import fill_defaults
from pretune.search.folder import SearchFolder
from pretune.search.ledger import Ledger
from pretune.search.local_ray import local_ray
from pretune.search.observer import Observer
from pretune.search.preparation import Inputs, load_inputs
from pretune.search.records import Record, ranked
from pretune.search.results import SearchResult, Trial
from pretune.search.spec import Spec
from pretune.search.store import connect, folder_uri, usable
from pretune.search.tracking import SearchTracker


def search(spec: Spec, out: Path | None, tracking_uri: str | None, observer: Observer) -> SearchResult:
    """Run, resume or extend a search. Ray does not start until the data and the backbone have proved good."""
    deadline = time.monotonic() + (spec.settings.time_limit or math.inf)
    folder = SearchFolder(user_path(out or spec.default_folder()))
    folder.check_settings(spec.identity())
    uri = tracking_uri or folder_uri(folder.path)
    store = connect(uri) if tracking_uri else None
    inputs = load_inputs(spec, observer)
    baselines = _baselines(inputs)
    inputs.check(baselines)

    with folder.locked():
        manifest = inputs.manifest()
        stored = folder.continued(manifest)
        task, tower = inputs.task(baselines, observer), inputs.text_tower()
        if not stored:  # only now, so that a start that was given up during the long encoding binds nobody
            folder.save_manifest(manifest)
        fill = partial(fill_defaults, tokenizer=tower.tokenizer, template=inputs.selection.dataset.template)
        del inputs  # and with it the image tower, unless the task holds that
        torch.cuda.empty_cache()
        observer.stage("Opening MLflow")
        store = store or connect(uri)
        with usable(store.uri):
            tracker = SearchTracker(store, folder, spec, stored or manifest, observer)
        ledger = Ledger(spec, folder, list(map(fill, baselines)), fill, tracker, observer, deadline)
        if not ledger.remaining:
            observer.note(f"{folder.path} already holds every trial asked for. A larger --trials extends the search.")
        status = "FAILED"
        try:
            if ledger.remaining:
                observer.stage("Starting Ray")
                with local_ray(folder.path / "ray.log"):
                    from pretune.search.tuning import run_trials

                    observer.plan(ledger.finished, len(ledger.finished) + ledger.remaining, list(spec.space.searched))
                    run_trials(ledger, task, tower, spec)
            status = "FINISHED" if ranked(ledger.finished) else "FAILED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            tracker.close(ledger.finished, status)

    def trial(record: Record) -> Trial:
        return Trial.of(record, folder.prompt_path(record), tracker.run_id_of(record))

    records = sorted(ledger.finished, key=lambda record: record.number)
    return SearchResult(
        out=str(folder.path),
        tracking_uri=store.uri,
        run_id=tracker.run_id,
        baselines=[trial(record) for record in records if record.role == "baseline"],
        best=next(map(trial, ranked(records)), None),
        trials=[trial(record) for record in records if record.role == "trial"],
        provenance=manifest.provenance,
        exhausted=ledger.exhausted,
    )


def _baselines(inputs: Inputs) -> list[Params]:
    """Return zero-shot with the data's template and with the plain one, then each method's preset."""
    space = inputs.spec.space
    templates = dict.fromkeys([space.fixed.get("template", inputs.selection.dataset.template), PLAIN_TEMPLATE])
    return [*(configure({"method": "zeroshot", "template": template}) for template in templates), *space.baselines()]
