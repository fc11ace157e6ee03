"""The runs that a search owes besides the sampler's, less those that its folder already holds."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import count

from pretune.config.spec import Spec
from pretune.data.draw import Draw
from pretune.features.variant import Variant
from pretune.parts.core.parameter import Params, same_configuration
from pretune.runs.budget import Budget
from pretune.runs.decision.confirmation import confirmation_runs
from pretune.runs.decision.leaders import leaders_of
from pretune.runs.records import PROBE, Record, Role, fitted, ranked


def opening_runs(spec: Spec, baselines: list[Params], cells: list[Params], stored: list[Record]) -> list[Record]:
    """Return the baselines, and then a grid's cells or the trials that were interrupted."""
    settings, runs = spec.settings, baseline_runs(spec, baselines, stored)
    if settings.sampler == "grid":
        runs += _cell_runs(spec, cells, stored)
    is_wanted = settings.equal_budget or settings.sampler == "grid"
    queued = {(run.role, run.number) for run in runs}
    # Whatever an earlier version of the space began is finished too.
    begun = (run for run in stored if run.state == "running" and (run.role, run.number) not in queued)
    return runs + [
        run
        for run in begun
        if run.role == "baseline"
        or (run.role == "trial" and (is_wanted or run.number < settings.trials or run.is_retrained))
    ]


def planned_trials(spec: Spec, fill: Callable[[Params], Params], stored: list[Record]) -> int:
    """Return how many trials there will be in the end, those of earlier versions of the space included."""
    if spec.settings.sampler != "grid":
        return Budget(spec.settings, spec.space, stored).planned()
    owed = _cell_runs(spec, [*map(fill, spec.space.cells())], stored)
    return len({run.number for run in (*stored, *owed) if run.role == "trial"})


def baseline_runs(spec: Spec, baselines: list[Params], stored: list[Record]) -> list[Record]:
    """Baselines share the search's own seed, so `pretune train` repeats them."""

    def place(run: Record) -> Hashable:
        sees_shots = run.params["method"] != "zeroshot"
        compared = {name: value for name, value in run.params.items() if name != "augment" or sees_shots}
        return next((at for at, params in enumerate(baselines) if same_configuration(params, compared)), None)

    return _outstanding([_run("baseline", params, spec.settings.draws[0]) for params in baselines], stored, place)


def zero_shot_rivals(baselines: list[Params], stored: list[Record]) -> list[Params]:
    """Return the zero-shot baselines on each backbone that a trial has used, whose images are therefore encoded."""
    used = {Variant.of(trial.params).backbone: Variant.of(trial.params) for trial in ranked(stored)}
    zero_shot = [params for params in baselines if params["method"] == "zeroshot"]
    return [params | variant.as_params() for variant in used.values() for params in zero_shot]


def closing_runs(spec: Spec, defaults: list[Params], stored: list[Record]) -> list[Record]:
    """Return the refit and the confirmation runs that the trials, now all ended, call for."""
    settings, trials = spec.settings, ranked(stored)
    leaders = leaders_of(stored, settings, spec.space, spec.edition)
    refitted = {best.number for best in leaders[: None if settings.equal_budget and not settings.confirm else 1]}
    # A refit that was interrupted is finished, even if its trial no longer leads.
    begun = {run.source for run in stored if (run.role, run.state) == ("refit", "running")}
    wanted = [
        replace(_run("refit", trial.params, settings.draws[0], trial.number), seed=trial.seed)
        for trial in trials
        if trial.number in refitted | begun and not fitted(trial, stored)
    ]
    # A trial that was rerun once stays in the contest, and so gets any further seeds too.
    entered = {run.source for run in confirmation_runs(stored)} | {leader.number for leader in leaders}
    entrants = [
        trial
        for trial in trials
        if trial.number in entered and not any(same_configuration(trial.params, params) for params in defaults)
    ]
    for draw in settings.fresh_draws if trials else ():
        wanted += [_run("confirmation", params, draw) for params in defaults]
        wanted += [_run("confirmation", trial.params, draw, trial.number) for trial in entrants]
    return _outstanding(
        wanted, stored, lambda run: (run.source, run.params["method"], spec.space.run_identity(run.params))
    )


def probe_runs(draws: list[Draw], stored: list[Record]) -> list[Record]:
    return _outstanding([_run("probe", PROBE, draw) for draw in draws], stored, lambda _: None)


def _cell_runs(spec: Spec, cells: list[Params], stored: list[Record]) -> list[Record]:
    wanted = [_run("trial", params, draw) for draw in spec.settings.draws for params in cells]
    return _outstanding(wanted, stored, lambda record: spec.space.run_identity(record.params))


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
