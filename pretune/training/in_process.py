"""The executor that needs no Ray."""

from pretune.training.crew import WorkerRuns
from pretune.training.dispatch import Dispatcher, WorkerLease, places_for
from pretune.training.execution import RunQueue, Workloads, all_placed
from pretune.training.failure import RunFailure


class InProcessExecutor:
    """Trains here, as a single worker would."""

    def __init__(self, *, gpu: bool) -> None:
        self._gpu = gpu

    def run(self, queue: RunQueue, workloads: Workloads) -> None:
        workloads = all_placed(workloads, gpu=self._gpu)
        places = min(places_for(each, each.tower.compute.device) for each in workloads.values())
        dispatcher = Dispatcher(queue, 1, places)
        while lease := dispatcher.next_lease():
            _train(lease, WorkerRuns(workloads))


def _train(lease: WorkerLease, worker_runs: WorkerRuns) -> None:
    instructions = lease.begin()
    while lease.runs:
        try:
            news = worker_runs.step(instructions)
        except Exception as error:  # it ends this lease alone, as it would on a worker
            lease.lose(RunFailure.of(error))
            return
        instructions = lease.hear(news)
