"""The executor that needs no Ray."""

from pretune.training.crew import Crew
from pretune.training.dispatch import Dispatcher, Shift, places_for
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
        while shift := dispatcher.next_shift():
            _train(shift, Crew(workloads))


def _train(shift: Shift, crew: Crew) -> None:
    orders = shift.begin()
    while shift.runs:
        try:
            news = crew.step(orders)
        except Exception as error:  # it ends this shift alone, as it would on a worker
            shift.lose(RunFailure.of(error))
            return
        orders = shift.hear(news)
