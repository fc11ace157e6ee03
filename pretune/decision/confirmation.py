"""Which trials lead, and what their reruns establish. The runs alone say so: no setting puts finished ones aside."""

from collections import defaultdict

from pretune.config.settings import Settings
from pretune.config.space import Space
from pretune.decision.budget import Arm, arm_of
from pretune.store.run import Run, ranked

_FEWEST_SEEDS = 2


def leaders_of(runs: list[Run], settings: Settings, space: Space) -> list[Run]:
    """Return the best few that really differ, or with an equal budget each arm's best. The best comes first."""
    trials = ranked(runs)
    if settings.equal_budget:
        best: dict[Arm, Run] = {}
        for trial in trials:
            best.setdefault(arm_of(trial, settings), trial)
        return [*best.values()]
    if not settings.distinct_leaders:
        return trials[: settings.confirm_top]
    leaders: list[Run] = []
    for trial in trials:
        if len(leaders) == settings.confirm_top:
            break
        if not any(space.are_alike(trial.params, leader.params) for leader in leaders):
            leaders.append(trial)
    return leaders


def confirmation_runs(records: list[Run]) -> list[Run]:
    """Return them in the order in which they were planned, less those of a trial that was deleted or replaced."""
    trials = {trial.number: trial.params for trial in ranked(records)}
    runs = sorted((record for record in records if record.role == "confirmation"), key=lambda run: run.number)
    return [run for run in runs if run.source is None or (run.source in trials and run.params == trials[run.source])]


def seeds_begun(runs: list[Run]) -> int:
    return len({run.draw for run in confirmation_runs(runs)})


def is_among(trial: Run, runs: list[Run]) -> bool:
    """Tell whether any of the runs confirms a trial. One that equals the defaults is confirmed by theirs."""
    return any(run.params == trial.params for run in runs)


def finished_confirmation(records: list[Run], leaders: list[Run]) -> list[list[Run]]:
    """Return each configuration's runs, as of the latest point at which all had ended on the same seeds.

    So more seeds or new leaders count once they are through, and until then the earlier result stands.
    """
    runs, trials = confirmation_runs(records), ranked(records)
    while runs:
        groups = _on_every_seed(runs, leaders)
        if groups and any(is_among(trial, group[:1]) for trial in trials for group in groups):
            return groups
        runs.pop()
    return []


def _on_every_seed(runs: list[Run], leaders: list[Run]) -> list[list[Run]]:
    """Return the configurations that have all the seeds of these runs, or none if the others are still owed some."""
    seeds = {run.draw for run in runs}
    if len(seeds) < _FEWEST_SEEDS or any(run.state == "running" for run in runs):
        return []
    groups = defaultdict(list)
    for run in runs:
        groups[run.source, run.params["method"]].append(run)
    # A trial that no longer leads holds nothing up.
    needed = {None, *(leader.number for leader in leaders)}
    if any(source in needed and len(group) < len(seeds) for (source, _), group in groups.items()):
        return []
    return [group for group in groups.values() if len(group) == len(seeds)]
