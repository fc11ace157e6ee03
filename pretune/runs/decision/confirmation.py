"""What a search's confirmation runs establish. The records alone say so: no setting can put finished runs aside."""

from collections import defaultdict

from pretune.parts.core.parameter import same_configuration
from pretune.runs.records import Record, ranked

_FEWEST_SEEDS = 2


def confirmation_runs(records: list[Record]) -> list[Record]:
    """Return them in the order in which they were planned, less those of a trial that was deleted or replaced."""
    trials = {trial.number: trial.params for trial in ranked(records)}
    runs = sorted((record for record in records if record.role == "confirmation"), key=lambda run: run.number)
    return [
        run
        for run in runs
        if run.source is None or (run.source in trials and same_configuration(run.params, trials[run.source]))
    ]


def seeds_begun(records: list[Record]) -> int:
    return len({run.draw for run in confirmation_runs(records)})


def is_among(trial: Record, runs: list[Record]) -> bool:
    """Tell whether any of the runs confirms a trial. One that equals the defaults is confirmed by theirs."""
    return any(same_configuration(run.params, trial.params) for run in runs)


def finished_confirmation(records: list[Record], leaders: list[Record]) -> list[list[Record]]:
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


def _on_every_seed(runs: list[Record], leaders: list[Record]) -> list[list[Record]]:
    """Return the configurations that have all the seeds of these runs, or none if the others are still owed some."""
    seeds = {run.draw for run in runs}
    if len(seeds) < _FEWEST_SEEDS or any(run.state == "running" for run in runs):
        return []
    groups = defaultdict(list)
    for run in runs:
        groups[run.source, run.params["method"]].append(run)
    # The first edition did not give added seeds to a trial that no longer led.
    needed = {None, *(leader.number for leader in leaders)}
    if any(source in needed and len(group) < len(seeds) for (source, _), group in groups.items()):
        return []
    return [group for group in groups.values() if len(group) == len(seeds)]
