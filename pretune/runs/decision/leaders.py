"""The trials that are worth rerunning on fresh seeds."""

from pretune.config.settings import Settings
from pretune.config.space import Space
from pretune.runs.budget import Arm, arm_of
from pretune.runs.records import Record, ranked


def leaders_of(records: list[Record], settings: Settings, space: Space, edition: int) -> list[Record]:
    """Return the best few that really differ, or with an equal budget each arm's best. The best comes first."""
    trials = ranked(records)
    if settings.equal_budget:
        best: dict[Arm, Record] = {}
        for trial in trials:
            best.setdefault(arm_of(trial, settings), trial)
        return [*best.values()]
    if edition == 1:
        return trials[: settings.confirm_top]
    leaders: list[Record] = []
    for trial in trials:
        if len(leaders) == settings.confirm_top:
            break
        if not any(space.are_alike(trial.params, leader.params) for leader in leaders):
            leaders.append(trial)
    return leaders
