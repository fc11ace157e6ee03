"""The runs that a search owes besides the sampler's, less those that its folder already holds."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import count

from pretune.config.spec import Spec
from pretune.data.draw import Draw
from pretune.parts.core.parameter import Params, same_configuration
from pretune.runs.decision.confirmation import confirmation_runs
from pretune.runs.records import PROBE, Record, Role, fitted, ranked


def opening_runs(spec: Spec, baselines: list[Params], cells: list[Params], stored: list[Record]) -> list[Record]:
    """Return the baselines, and then a grid's cells or the trials that were interrupted."""
    settings = spec.settings
    # Baselines share the search's own seed, so `pretune train` repeats them.
    wanted = [replace(_run("baseline", params, settings.draws[0]), number=at) for at, params in enumerate(baselines)]
    runs = _outstanding(wanted, stored, lambda record: record.number)
    if settings.sampler == "grid":
        wanted = [_run("trial", params, draw) for draw in settings.draws for params in cells]
        return runs + _outstanding(wanted, stored, lambda record: spec.space.identity(record.params))
    trials = (record for record in stored if record.role == "trial" and record.number < settings.trials)
    return runs + [record for record in trials if record.state == "running"]


def closing_runs(spec: Spec, defaults: list[Params], stored: list[Record]) -> list[Record]:
    """Return the refit and the confirmation runs that the trials, now all ended, call for."""
    settings, trials = spec.settings, ranked(stored)
    wanted = [
        replace(_run("refit", best.params, settings.draws[0], best.number), seed=best.seed)
        for best in trials[:1]
        if not fitted(best, stored)
    ]
    # A trial that was rerun once stays in the contest, and so gets any further seeds too.
    entered = {run.source for run in confirmation_runs(stored)}
    entrants = [
        trial
        for place, trial in enumerate(trials)
        if place < settings.confirm_top or trial.number in entered
        if not any(same_configuration(trial.params, params) for params in defaults)
    ]
    for draw in settings.fresh_draws if trials else ():
        wanted += [_run("confirmation", params, draw) for params in defaults]
        wanted += [_run("confirmation", trial.params, draw, trial.number) for trial in entrants]
    return _outstanding(wanted, stored, lambda run: (run.source, run.params["method"], spec.space.identity(run.params)))


def probe_runs(draws: list[Draw], stored: list[Record]) -> list[Record]:
    return _outstanding([_run("probe", PROBE, draw) for draw in draws], stored, lambda _: None)


def _run(role: Role, params: Params, draw: Draw, source: int | None = None) -> Record:
    return Record(role, 0, params, draw.seed, shots=draw.shots, draw=draw.seed, source=source)


def _outstanding(wanted: list[Record], stored: list[Record], what: Callable[[Record], Hashable]) -> list[Record]:
    """Leave out the runs that have ended, and number the others. One that was interrupted keeps its number."""

    def key(record: Record) -> Hashable:
        return record.role, what(record), None if record.role == "baseline" else (record.shots, record.draw)

    roles = {record.role for record in wanted}
    known = {key(record): record for record in stored if record.role in roles}
    taken = {(record.role, record.number) for record in stored}
    numbers = {role: count() for role in roles}
    runs = []
    for record in wanted:
        if (earlier := known.get(key(record))) is None:
            free = next(number for number in numbers[record.role] if (record.role, number) not in taken)
            runs.append(replace(record, number=free))
        elif earlier.state == "running":
            runs.append(replace(record, number=earlier.number))
    return runs
