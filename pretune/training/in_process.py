"""The executor that needs no Ray."""

from pretune.training.execution import Assignment, RunQueue, Workload
from pretune.training.failure import RunFailure
from pretune.training.runner import Runner


class InProcessExecutor:
    """Trains one run after another, here."""

    def __init__(self, *, gpu: bool) -> None:
        self._gpu = gpu

    def run(self, queue: RunQueue, workload: Workload) -> None:
        workload = workload.placed(gpu=self._gpu)
        while run := queue.start_next():
            _train(run, queue, workload)


def _train(run: Assignment, queue: RunQueue, workload: Workload) -> None:
    runner, pruned = Runner(run, workload, queue.checkpoint_of(run)), False
    while True:
        try:
            report = runner.step(pruned=pruned)
        except Exception as error:  # it fails this run alone, as it would on a worker
            queue.lose(run, RunFailure.of(error))
            return
        queue.report(run, report)
        if report.is_last:
            return
        assert report.point
        pruned = not queue.goes_on(run, report.point)
