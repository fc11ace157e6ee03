"""Where ASHA judges a trial. Rungs are shares of a trial's own schedule, so long and short trials compare."""

import math

from pretune.config.settings import Settings
from pretune.runs.records import Record

# The first epoch runs at the warm-up rate, and so says nothing about a configuration.
_EARLIEST = 2


def rung_epochs(record: Record, settings: Settings) -> list[int]:
    """Return the epoch of each rung. Short schedules put several on one epoch, which counts as the lowest of them."""
    epochs, found = record.params.get("epochs", 0), list[int]()
    while settings.asha and record.role == "trial":
        exact = epochs * settings.first_rung * settings.reduction ** len(found)
        epoch = max(_EARLIEST, math.ceil(round(exact, 9)))
        if epoch >= epochs:
            break
        found.append(epoch)
    return found


def rung_objectives(record: Record, settings: Settings) -> dict[int, float]:
    """Return the objective at each rung that a run has reached, by the rung's number."""
    epochs = rung_epochs(record, settings)
    return {
        epochs.index(point.epoch): point.objective
        for point in record.curve
        if point.epoch in epochs and point.objective is not None
    }
