"""First the baselines and the trials. Once all of those have ended, the runs that depend on which trials lead."""

import time
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from pretune.cluster.joined_ray import joined_ray
from pretune.cluster.local_ray import local_ray
from pretune.data.draw import Draw
from pretune.runs.folder import SearchFolder
from pretune.runs.observer import Observer
from pretune.runs.records import Manifest
from pretune.search import plan
from pretune.search.preparation import Inputs, Tasks
from pretune.search.queue import SearchQueue
from pretune.training.history import Point, mean_outcome
from pretune.training.probe import fit_probe

if TYPE_CHECKING:
    from pretune.cluster.capacity import Capacity
    from pretune.cluster.extraction import ClusterExtractors


class Stages:
    def __init__(
        self, inputs: Inputs, folder: SearchFolder, observer: Observer, address: str | None, stack: ExitStack
    ) -> None:
        """Ray is started or joined when it is first needed, and left when the `stack` closes."""
        self._inputs, self._folder, self._observer = inputs, folder, observer
        self._address, self._stack, self._worked = address, stack, False

    def settle_precision(self, manifest: Manifest) -> Manifest:
        """Hold the whole search to one precision, since scores in another would not compare."""
        inputs, records = self._inputs, self._folder.records()
        of_runs = (record.outcome.provenance.precision for record in records if record.outcome)
        earlier = manifest.provenance.precision or next(filter(None, of_runs), None)
        precision = earlier or (self._extractors if self._address else inputs).compute.precision
        if precision != inputs.compute.precision and not self._address:
            self._observer.note(
                f"This search has runs in {precision}, and goes on in it so that they compare. That may be slower "
                f"here than {inputs.compute.precision}, in which a search with another --out would run."
            )
        is_unknown = bool(records) and not earlier and not inputs.spec.settings.precision
        inputs.fix_precision(precision)
        if is_unknown:
            self._observer.note(
                f"This search's earlier runs do not name their precision, and any further ones are in {precision}. "
                "If only some of them had a GPU, they do not compare exactly."
            )
        return manifest if records else replace(manifest, provenance=replace(manifest.provenance, precision=precision))

    def encode(self, draws: list[Draw]) -> Tasks:
        if not self._address:
            return self._inputs.tasks(draws)
        tasks = self._inputs.tasks(draws, self._extractors)
        self._extractors.release()
        return tasks

    def run(self, queue: SearchQueue) -> None:
        inputs, spec = self._inputs, self._inputs.spec
        settings = spec.settings
        cells = [*map(inputs.fill, spec.space.cells())] if settings.sampler == "grid" else []
        queue.enqueue(plan.opening_runs(spec, [*map(inputs.fill, inputs.baselines)], cells, queue.records))
        self._work(queue, settings.draws, sampling=True)
        if queue.remaining:
            return
        queue.enqueue(plan.closing_runs(spec, [*map(inputs.fill, spec.space.baselines())], queue.records))
        if queue.remaining and queue.has_time:
            self._observer.stage("Confirming the leaders" if settings.confirm else "Refitting the best trial")
            self._work(queue, [settings.draws[0], *settings.fresh_draws], sampling=False)
        if not self._worked and not queue.remaining:
            more = "" if settings.sampler == "grid" else " A larger --trials extends the search."
            self._observer.note(f"{self._folder.path} already holds every trial asked for.{more}")

    def _work(self, queue: SearchQueue, draws: list[Draw], *, sampling: bool) -> None:
        inputs, tasks = self._inputs, self.encode(draws)
        probes = plan.probe_runs(draws, queue.records) if inputs.on_all_classes else []
        if not (probes or queue.remaining):
            return
        finished = queue.finished
        self._observer.plan(finished, len(finished) + len(probes) + queue.remaining, [*inputs.spec.space.searched])
        for record in probes:
            record.started, of_draw = time.time(), tasks[inputs.spec.settings.draw_of(record.shots, record.draw)]
            products = {name: fit_probe(task, inputs.compute) for name, task in of_draw.items()}
            mean = mean_outcome([product.outcome for product in products.values()])
            record.curve = [Point(0, None, mean.val, mean.objective)]
            queue.finish(record, "complete", products)
        if queue.remaining:
            capacity, self._worked = self._capacity, True
            from pretune.cluster.tuning import run_trials

            run_trials(queue, tasks, inputs.text_tower(), inputs.spec, capacity, sampling=sampling)

    @cached_property
    def _capacity(self) -> "Capacity":
        log_file, address = self._folder.path / "ray.log", self._address
        self._observer.stage(f"Joining the Ray at {address}" if address else "Starting Ray")
        self._stack.enter_context(joined_ray(address, log_file) if address else local_ray(log_file))
        from pretune.cluster.capacity import Capacity

        return Capacity(self._observer, elastic=bool(address))

    @cached_property
    def _extractors(self) -> "ClusterExtractors":
        capacity = self._capacity
        from pretune.cluster.extraction import ClusterExtractors

        return ClusterExtractors(self._inputs.backbone.image, self._inputs.spec.settings, capacity)
