"""A search's trials as one Optuna study, for Optuna's plots and importances.

Those need a parameter to have one distribution in all the trials. So each spans every version of the space.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from pretune.config.space import Choice, Dimension, Range, Space
from pretune.decision.search import Search
from pretune.parts.core.parameter import Params
from pretune.store.run import Run

_STATES = {
    "running": TrialState.RUNNING,
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
}


def study_of(search: Search) -> optuna.Study:
    trials = {run.number: run for run in search.runs if run.role == "trial"}
    values = {number: _values_of(trial, search) for number, trial in trials.items()}
    distributions = {
        name: _spanning(dimensions, [each[name] for each in values.values() if name in each])
        for name, dimensions in _varied(search).items()
    }
    with _quietly():
        study = optuna.create_study(study_name=search.name, direction="maximize")
    for number in range(max(trials, default=-1) + 1):
        if number in trials:
            study.add_trial(_frozen(trials[number], values[number], distributions))
        else:  # its folder was deleted, and Optuna leaves no gap in its numbers
            study.add_trial(create_trial(state=TrialState.FAIL))
    return study


def _values_of(trial: Run, search: Search) -> Params:
    """A trial that is older than a parameter had that one's default."""
    values = search.space.registry.configure(trial.params) | trial.params | {"shots": trial.shots}
    return {name: value for name, value in values.items() if value is not None}


def _varied(search: Search) -> dict[str, list[Dimension]]:
    """Return what any version searched or any edit changed, with each version's dimension for it."""
    spaces = [Space.of_document(version.parameters) for version in search.manifest.spaces]
    varied: dict[str, list[Dimension]] = {}
    for space in spaces:
        for name, dimension in space.searched.items():
            varied.setdefault(name, []).append(dimension)
    for space in spaces:
        for name, value in space.fixed.items():
            if name in varied or any(other.fixed.get(name) != value for other in spaces):
                varied.setdefault(name, []).append(Choice((value,)))
    if isinstance(search.settings.shots, list):
        varied["shots"] = [Choice(tuple(search.settings.shots))]
    return varied


def _spanning(dimensions: list[Dimension], taken: list[Any]) -> BaseDistribution:
    ranges = [each for each in dimensions if isinstance(each, Range)]
    listed = [value for each in dimensions if isinstance(each, Choice) for value in each.values]
    if not ranges:
        return CategoricalDistribution([*dict.fromkeys([*listed, *taken])])
    numbers = [end for each in ranges for end in (each.low, each.high)]
    numbers += [value for value in (*listed, *taken) if not isinstance(value, str)]
    low, high = min(numbers), max(numbers)
    log = ranges[-1].log and low > 0
    if all(isinstance(number, int) for number in numbers):
        return IntDistribution(int(low), int(high), log=log)
    return FloatDistribution(low, high, log=log)


def _frozen(trial: Run, values: Params, distributions: dict[str, BaseDistribution]) -> FrozenTrial:
    own = {
        name: distribution
        for name, distribution in distributions.items()
        # A word such as `auto` has no place in a range.
        if name in values and (isinstance(distribution, CategoricalDistribution) or not isinstance(values[name], str))
    }
    frozen = create_trial(
        state=_STATES[trial.state],
        value=trial.result.objective if trial.result else None,
        params={name: values[name] for name in own},
        distributions=own,
        intermediate_values={point.epoch: point.objective for point in trial.curve if point.objective is not None},
        user_attrs={"space": trial.space, "seed": trial.seed},
    )
    frozen.datetime_start = datetime.fromtimestamp(trial.started)
    if trial.state != "running":
        frozen.datetime_complete = datetime.fromtimestamp(trial.ended)
    return frozen


@contextmanager
def _quietly() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
