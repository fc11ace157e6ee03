"""First the baselines and the trials. Once all of those have ended, the runs that depend on which trials lead."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING

from pretune.cluster.executor import RayExecutor
from pretune.data.draw import Draw
from pretune.features.variant import Variant
from pretune.runs.observer import Observer
from pretune.runs.records import Manifest, Record, ranked
from pretune.search import plan
from pretune.search.preparation import Inputs
from pretune.search.queue import SearchQueue
from pretune.search.variants import Variants
from pretune.training.execution import Executor, Workload
from pretune.training.history import Point, mean_outcome
from pretune.training.in_process import InProcessExecutor
from pretune.training.probe import fit_probe
from pretune.training.task import Tasks

if TYPE_CHECKING:
    from pretune.cluster.extraction import ClusterExtractors


class Stages:
    """Encodes each stage's images, and gives its runs to an executor."""

    def __init__(
        self, variants: Variants, observer: Observer, executor: Executor, cluster: RayExecutor | None = None
    ) -> None:
        """With a `cluster`, this process neither encodes nor trains."""
        self._variants, self._inputs = variants, variants.first
        self._observer, self._executor, self._cluster = observer, executor, cluster
        self._extractors: dict[Inputs, ClusterExtractors] = {}
        self.has_trained = False

    def settle_precision(self, manifest: Manifest, records: list[Record]) -> Manifest:
        """Hold the whole search to one precision, since scores in another would not compare."""
        inputs = self._inputs
        of_runs = (record.outcome.provenance.precision for record in records if record.outcome)
        earlier = manifest.provenance.precision or next(filter(None, of_runs), None)
        precision = earlier or (self._extractors_of(inputs) if self._cluster else inputs).compute.precision
        if precision != inputs.compute.precision and not self._cluster:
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

    def encode(self, draws: list[Draw], inputs: Inputs | None = None) -> Tasks:
        inputs = inputs or self._inputs
        if not self._cluster:
            return inputs.tasks(draws)
        tasks = inputs.tasks(draws, self._extractors_of(inputs))
        self._extractors_of(inputs).release()
        return tasks

    def open(self, queue: SearchQueue) -> None:
        """Queue the opening runs. A classifier's that need no training run at once, without waiting for Ray."""
        inputs, spec = self._inputs, self._inputs.spec
        settings, fill = spec.settings, self._variants.fill
        cells = [*map(fill, spec.space.cells())] if settings.sampler == "grid" else []
        queue.enqueue(plan.opening_runs(spec, [*map(fill, inputs.baselines)], cells, queue.records))
        if settings.cross_validates and queue.is_untrained_next:
            queue.only_untrained = True
            self._work(queue, settings.draws, self._nearest_executor)
            queue.only_untrained = False
            if queue.remaining and ranked(queue.records):
                self._observer.stage("A classifier is ready to use. Stopping from here on leaves the best so far.")

    def run(self, queue: SearchQueue) -> None:
        inputs, spec = self._inputs, self._inputs.spec
        settings = spec.settings
        self._work(queue, settings.draws, self._executor)
        if queue.remaining:
            return
        fill = self._variants.fill
        if "backbone" in spec.space.searched:
            rivals = plan.zero_shot_rivals([*map(fill, inputs.baselines)], queue.records)
            queue.enqueue(plan.baseline_runs(spec, rivals, queue.records))
            self._work(queue, settings.draws[:1], self._nearest_executor)
        closing = plan.closing_runs(spec, [*map(fill, spec.space.baselines())], queue.records)
        queue.enqueue(run for run in closing if run.role == "refit")
        if queue.remaining and queue.has_time:
            self._observer.stage("Refitting the best trial")
            self._work(queue, settings.draws[:1], self._nearest_executor)
        queue.enqueue(run for run in closing if run.role != "refit")
        if queue.remaining and queue.has_time:
            self._observer.stage("Confirming the leaders")
            self._work(queue, [settings.draws[0], *settings.fresh_draws], self._executor)

    def _work(self, queue: SearchQueue, draws: list[Draw], executor: Executor) -> None:
        inputs, tasks = self._inputs, self.encode(draws)
        probes = plan.probe_runs(draws, queue.records) if inputs.on_all_classes else []
        if not (probes or queue.remaining):
            return
        finished = queue.finished
        self._observer.plan(finished, len(finished) + len(probes) + queue.remaining, [*inputs.spec.space.searched])
        for record in [] if queue.only_untrained else probes:
            record.started = time.time()
            draw = inputs.spec.settings.draw_of(record.shots, record.draw)
            products = {name: fit_probe(task, inputs.compute, draw.seed) for name, task in tasks[draw].items()}
            mean = mean_outcome([product.outcome for product in products.values()])
            record.curve = [Point(0, None, mean.val, mean.objective)]
            queue.finish(record, "complete", products)
        workloads = {Variant.of(inputs.spec.space.first_variant): inputs.workload(tasks)}
        while queue.remaining:
            self.has_trained = True
            workloads |= {each: self._workload(each, draws) for each in queue.awaited if each not in workloads}
            queue.encoded = {*workloads}
            executor.run(queue, workloads)
            if not queue.awaited:
                return

    def _workload(self, variant: Variant, draws: list[Draw]) -> Workload:
        inputs = self._variants.inputs(variant)
        return inputs.workload(self.encode(draws, inputs))

    @property
    def _nearest_executor(self) -> Executor:
        return self._cluster or InProcessExecutor(gpu=self._inputs.spec.settings.may_use_gpu)

    def _extractors_of(self, inputs: Inputs) -> "ClusterExtractors":
        assert self._cluster
        if inputs not in self._extractors:
            self._extractors[inputs] = self._cluster.extractors(inputs.backbone.image, inputs.spec.settings)
        return self._extractors[inputs]
