"""Doing a stage: encoding its images, and giving its runs to an executor."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from pretune.backbone.names import INT8, Precisions
from pretune.cluster.executor import RayExecutor
from pretune.data.draw import Draw
from pretune.decision.plan import Stage
from pretune.decision.search import Search
from pretune.features.needs import Variant
from pretune.observer import Observer
from pretune.results import FullResult
from pretune.search.preparation import Inputs, VariantInputs
from pretune.search.queue import SearchQueue
from pretune.store.run import Run
from pretune.training.execution import Executor, Workload
from pretune.training.probe import fit_probe
from pretune.training.task import Tasks
from pretune.training.workers import InProcessExecutor

if TYPE_CHECKING:
    from pretune.cluster.extraction import ClusterExtractors


class Workshop:
    """Has the inputs and the executors that any stage needs, and knows nothing of what one is for."""

    def __init__(
        self, inputs: Inputs, observer: Observer, executor: Executor, cluster: RayExecutor | None = None
    ) -> None:
        """With a `cluster`, the backbone's encoding and all training happen on its workers."""
        self._inputs, self._first = inputs, inputs.first
        self._observer, self._executor, self._cluster = observer, executor, cluster
        self._extractors: dict[VariantInputs, ClusterExtractors] = {}

    def in_one_precision(self, search: Search) -> Search:
        """Hold the whole search to one precision, since scores in another would not compare."""
        first, provenance, runs = self._first, search.manifest.provenance, [*search.runs, *search.outdated]
        earlier = provenance.precision or next((run.precision for run in runs if run.precision), None)
        own = (self._extractors_of(first) if self._cluster and not earlier else first).compute
        text = earlier or own.precision
        if text != first.compute.precision and not self._cluster:
            self._observer.note(
                f"This search has runs in {text}, and goes on in it so that they compare. That may be slower "
                f"here than {first.compute.precision}, in which a search with another --out would run."
            )
        if runs and not earlier and not search.settings.precision:
            self._observer.note(
                f"This search's earlier runs do not name their precision, and any further ones are in {text}. "
                "If only some of them had a GPU, they do not compare exactly."
            )
        fastest = INT8 if own.device == "cpu" and self._inputs.is_faster_in_int8 else own.precisions.image
        image = provenance.image_precision or (text if earlier or runs else fastest)
        first.fix_precisions(Precisions(text, image))
        self._extractors.clear()  # which have no workers yet, and would compute as they chose
        if runs:
            return search
        provenance = replace(provenance, precision=text, image_precision=image)
        return search.with_manifest(replace(search.manifest, provenance=provenance))

    def encode(self, draws: list[Draw], inputs: VariantInputs | None = None) -> Tasks:
        inputs = inputs or self._first
        if not self._cluster:
            return inputs.tasks(draws)
        tasks = inputs.tasks(draws, self._extractors_of(inputs))
        self._extractors_of(inputs).release()
        return tasks

    def do(self, stage: Stage, queue: SearchQueue) -> None:
        """Return once the queue, which has begun the stage, has nothing more to start."""
        first = self._first
        workloads = {first.variant: first.workload(self.encode(stage.draws))}
        finished = queue.finished
        self._observer.plan(finished, len(finished) + stage.counts.total(), first.definition.varied)
        for run in (run for run in stage.runs if run.role == "probe"):
            queue.compute(run, partial(self._probed, run))
        in_process = InProcessExecutor(gpu=first.definition.settings.may_use_gpu)
        executor = self._executor if stage.needs_workers else self._cluster or in_process
        while queue.has_more:
            workloads |= {each: self._workload(each, stage.draws) for each in queue.awaited if each not in workloads}
            queue.encoded = {*workloads}
            executor.run(queue, workloads)
            if not queue.awaited:
                return

    def _probed(self, run: Run) -> dict[str, FullResult]:
        first = self._first
        workload = self._workload(first.variant, [run.drawn]).placed(gpu=first.definition.settings.may_use_gpu)
        tasks = workload.tasks[run.drawn].items()
        return {name: fit_probe(task, workload.tower.compute, run.seed) for name, task in tasks}

    def _workload(self, variant: Variant, draws: list[Draw]) -> Workload:
        inputs = self._inputs.of(variant)
        return inputs.workload(self.encode(draws, inputs))

    def _extractors_of(self, inputs: VariantInputs) -> "ClusterExtractors":
        assert self._cluster
        if inputs not in self._extractors:
            self._extractors[inputs] = self._cluster.extractors(inputs.towers, inputs.definition.settings)
        return self._extractors[inputs]
