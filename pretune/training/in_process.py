"""The executor that needs no Ray."""

from pretune.training.crew import Crew
from pretune.training.dispatch import Dispatcher, Shift, places_for
from pretune.training.execution import RunQueue, Workload
from pretune.training.failure import RunFailure


class InProcessExecutor:
    """Trains here, as a single worker would."""

    def __init__(self, *, gpu: bool) -> None:
        self._gpu = gpu

    def run(self, queue: RunQueue, workload: Workload) -> None:
        workload = workload.placed(gpu=self._gpu)
        dispatcher = Dispatcher(queue, 1, places_for(workload, workload.tower.compute.device))
        while shift := dispatcher.next_shift():
            _train(shift, Crew(workload))


def _train(shift: Shift, crew: Crew) -> None:
    orders = shift.begin()
    while shift.runs:
        try:
            news = crew.step(orders)
        except Exception as error:  # it ends this shift alone, as it would on a worker
            shift.lose(RunFailure.of(error))
            return
        orders = shift.hear(news)
