"""An equal budget's outcome: each value's best trial, and what each value got."""

from dataclasses import replace

from pretune.config.space import Choice
from pretune.decision.budget import Arm, arm_of
from pretune.decision.groups import GroupSummary
from pretune.decision.plan import what_is_lacking
from pretune.decision.search import Search
from pretune.decision.verdict import Verdict
from pretune.report.cells import duration
from pretune.report.runs import STATES, count_states, heading, objective, tested
from pretune.report.sheets import Cell, Number, Sheet, is_numbered
from pretune.store.run import Run, arm_name, ranked, subject


def arms_sheet(search: Search) -> Sheet:
    """Return a row for each value, in the space's order. States in which no trial is have no column."""
    arms = _trials_by_arm(search)
    counts = count_states(trial for trials in arms.values() for trial in trials)
    states = [state for state in STATES if counts[state] or state in ("complete", "pruned")]

    def row(arm: Arm, trials: list[Run]) -> list[Cell]:
        best = next(iter(ranked(trials)), None)
        its_counts = count_states(trials)
        scores: list[Cell] = [subject(best), objective(best), tested(best, search)] if best else [None] * 3
        by_state = [its_counts[state] for state in states]
        return [_name(arm, search), *scores, len(trials), *by_state, _training_time(trials)]

    scored = ["Best", heading(search), heading(search, "test")]
    headings = ["Budget of", *scored, "Trials", *map(str.capitalize, states), "Training time"]
    return Sheet(headings, [row(arm, trials) for arm, trials in arms.items()])


def arms_text(search: Search) -> str:
    """Say what was promised, and claim no equality that the records do not show."""
    settings, arms = search.settings, _trials_by_arm(search)
    if settings.equal_time:
        share = f"{duration(settings.equal_time)} of training, and finishes any trial that it has begun"
        is_unequal = bool(what_is_lacking(search)) or len(arms) > len(_listed(search))
    else:
        share = "the same number of trials"
        is_unequal = len({len(trials) for trials in arms.values()}) > 1
    warning = " They have not all had the same, so mind that in comparing them." if is_unequal else ""
    return f"Each {settings.equal_budget} is allowed {share}.{warning}"


def arms_caption(search: Search) -> str:
    return f"{arms_text(search)} These scores are of one run in the search."


def arm_standings(search: Search, verdict: Verdict) -> list[GroupSummary]:
    """Return one standing for each value, and then what was not searched. A value's former leaders are left out.

    A best trial that equals the defaults is confirmed by their reruns, so those then stand for its value too.
    """
    named = {each.name: each for each in verdict.standings if each.kind == "trial" and not is_numbered(each)}
    unsearched = [each for each in verdict.standings if each.kind != "trial"]
    for leader in search.leaders:
        name = _name(arm_of(leader, search.settings), search)
        for standing in unsearched:
            if standing.kind == "defaults" and standing.params == leader.params:
                named.setdefault(name, replace(standing, name=name))
    return [*named.values(), *unsearched]


def with_budgets(sheet: Sheet, search: Search) -> Sheet:
    """Add what each value got to the rows that bear its name."""
    budgets: dict[Cell, list[Cell]] = {
        _name(arm, search): [len(trials), _training_time(trials)] for arm, trials in _trials_by_arm(search).items()
    }
    rows = [[*row, *budgets.get(row[0], [None, None])] for row in sheet.rows]
    return Sheet([*sheet.headings, "Trials", "Training time"], rows)


def _name(arm: Arm, search: Search) -> str:
    parameter = search.settings.equal_budget or ""
    return f"no {parameter}" if arm is None else arm_name(parameter, arm)


def _listed(search: Search) -> tuple[Arm, ...]:
    choice = search.space.searched.get(search.settings.equal_budget or "")
    return choice.values if isinstance(choice, Choice) else ()


def _trials_by_arm(search: Search) -> dict[Arm, list[Run]]:
    """Values that an edit has taken out of the space come last."""
    arms: dict[Arm, list[Run]] = {arm: [] for arm in _listed(search)}
    for run in search.runs:
        if run.role == "trial":
            arms.setdefault(arm_of(run, search.settings), []).append(run)
    return arms


def _training_time(trials: list[Run]) -> Cell:
    """It is unknown if any trial was not timed."""
    if any(trial.result and not trial.seconds for trial in trials):
        return None
    seconds = sum(trial.seconds for trial in trials)
    return Number(round(seconds, 2), duration(seconds))
