"""A whole search, from a spec to its result."""

import math
import time
from contextlib import ExitStack
from pathlib import Path

from pretune.paths import user_path
from pretune.search import plan
from pretune.search.folder import SearchFolder
from pretune.search.ledger import Ledger
from pretune.search.local_ray import local_ray
from pretune.search.observer import Observer
from pretune.search.preparation import Inputs, load_inputs
from pretune.search.results import SearchResult
from pretune.search.settings import Draw
from pretune.search.spec import Spec
from pretune.search.store import connect, folder_uri, usable
from pretune.search.stored import StoredSearch
from pretune.search.tracking import SearchTracker
from pretune.training.history import Point, mean_outcome
from pretune.training.probe import fit_probe


def search(spec: Spec, out: Path | None, tracking_uri: str | None, observer: Observer) -> SearchResult:
    """Run, resume or extend a search. Ray does not start until the data and the backbone have proved good."""
    deadline = time.monotonic() + (spec.settings.time_limit or math.inf)
    folder = SearchFolder(user_path(out or spec.default_folder()))
    folder.check_settings(spec.identity())
    uri = tracking_uri or folder_uri(folder.path)
    store = connect(uri) if tracking_uri else None
    inputs = load_inputs(spec, observer)

    with folder.locked():
        manifest = folder.continued(inputs.manifest())
        inputs.rename(manifest.datasets)
        inputs.tasks(spec.settings.draws)
        # Only now, so that a start that was given up during the long encoding binds nobody.
        folder.save_manifest(manifest, inputs.listings())
        observer.stage("Opening MLflow")
        store = store or connect(uri)
        with usable(store.uri):
            tracker = SearchTracker(store, folder, spec, manifest, observer)
        ledger = Ledger(spec, folder, inputs.fill, tracker, observer, deadline)
        status = "FAILED"
        try:
            _Stages(inputs, ledger, folder, observer).run()
            status = (
                "FINISHED" if any((run.role, run.state) == ("trial", "complete") for run in ledger.records) else status
            )
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            stored = StoredSearch(folder, manifest, ledger.records)
            tracker.close(stored, status)
    return SearchResult.of(stored, tracker, exhausted=ledger.exhausted, finished=not ledger.remaining)


class _Stages:
    """First the baselines and the trials. Once all of those have ended, the runs that depend on which trials lead."""

    def __init__(self, inputs: Inputs, ledger: Ledger, folder: SearchFolder, observer: Observer) -> None:
        self._inputs, self._ledger, self._folder, self._observer = inputs, ledger, folder, observer
        self._ray_started = False

    def run(self) -> None:
        inputs, ledger, spec = self._inputs, self._ledger, self._inputs.spec
        settings = spec.settings
        with ExitStack() as stack:
            cells = [*map(inputs.fill, spec.space.cells())] if settings.sampler == "grid" else []
            ledger.enqueue(plan.opening_runs(spec, [*map(inputs.fill, inputs.baselines)], cells, ledger.records))
            self._work(settings.draws, stack, sampling=True)
            if ledger.remaining:
                return
            ledger.enqueue(plan.closing_runs(spec, [*map(inputs.fill, spec.space.baselines())], ledger.records))
            if ledger.remaining and ledger.has_time:
                self._observer.stage("Confirming the leaders" if settings.confirm else "Refitting the best trial")
                self._work([settings.draws[0], *settings.fresh_draws], stack, sampling=False)
        if not self._ray_started and not ledger.remaining:
            more = "" if settings.sampler == "grid" else " A larger --trials extends the search."
            self._observer.note(f"{self._folder.path} already holds every trial asked for.{more}")

    def _work(self, draws: list[Draw], stack: ExitStack, *, sampling: bool) -> None:
        inputs, ledger = self._inputs, self._ledger
        tasks = inputs.tasks(draws)
        probes = plan.probe_runs(draws, ledger.records) if inputs.on_all_classes else []
        if not (probes or ledger.remaining):
            return
        finished = ledger.finished
        self._observer.plan(finished, len(finished) + len(probes) + ledger.remaining, [*inputs.spec.space.searched])
        for record in probes:
            record.started, of_draw = time.time(), tasks[inputs.spec.settings.draw_of(record.shots, record.draw)]
            products = {name: fit_probe(task, inputs.compute) for name, task in of_draw.items()}
            mean = mean_outcome([product.outcome for product in products.values()])
            record.curve = [Point(0, None, mean.val, mean.objective)]
            ledger.finish(record, "complete", products)
        if not ledger.remaining:
            return
        if not self._ray_started:
            self._observer.stage("Starting Ray")
            self._ray_started = True
            stack.enter_context(local_ray(self._folder.path / "ray.log"))
        from pretune.search.tuning import run_trials

        run_trials(ledger, tasks, inputs.text_tower(), inputs.spec, sampling=sampling)
