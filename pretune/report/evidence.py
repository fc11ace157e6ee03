"""What stands beside a verdict: each arm's best under an equal budget, and reruns that it cannot count yet."""

from collections import defaultdict
from collections.abc import Iterator

from pretune.config.space import Choice
from pretune.decision.budget import Arm, arm_of
from pretune.decision.comparison import compare
from pretune.decision.groups import GroupSummary, confirmation_runs, finished_confirmation
from pretune.decision.plan import what_is_lacking
from pretune.decision.search import Search
from pretune.formatting import duration, percent
from pretune.report.runs import RULED_OUT, STATES, count_states, heading, metric, objective, state_of, tested
from pretune.report.sheets import Cell, Number, Sheet, signed
from pretune.store.run import Run, arm_name, ranked, subject

_SPLITS = {"val": "validation", "test": "test"}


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


class Reruns:
    """Sets each of them against its configuration's run in the search, and against the best's on the same seed."""

    def __init__(self, search: Search) -> None:
        self._search, verdict = search, search.verdict
        self._ended = [run for run in confirmation_runs(search.current) if state_of(run) not in ("running", RULED_OUT)]
        is_confirmed = verdict and verdict.confirmed
        groups = finished_confirmation(search.current, search.leaders, search.lost) if is_confirmed else []
        counted = {run.number for group in groups for run in group}
        self.uncounted = [run for run in self._ended if run.number not in counted]
        self._names = {each.trial: each.name for each in verdict.standings if each.kind == "trial"} if verdict else {}
        self._trials = {trial.number: trial for trial in ranked(search.runs)}

    def sheet(self) -> Sheet:
        def row(run: Run) -> list[Cell]:
            cells: list[Cell] = [self._name(run), run.seed, run.state]
            for split in _SPLITS:
                change = self._change(run, split)
                cells += [self._score(run, split), None if change is None else signed(change)]
            return cells

        val, test = (heading(self._search, split) for split in _SPLITS)
        return Sheet(["Rerun of", "Seed", "State", val, "Val change", test, "Test change"], [*map(row, self.uncounted)])

    def caption(self) -> str:
        return "Reruns that the verdict does not count yet. A change is from that configuration's run in the search."

    def findings(self) -> Iterator[str]:
        if not self.uncounted:
            return
        count = len(self.uncounted)
        ended = "1 rerun on a fresh seed has" if count == 1 else f"{count:,} reruns on fresh seeds have"
        yield f"{ended} ended outside this verdict, which waits until all rivals have the same two or more seeds."
        if failed := sum(run.state == "failed" for run in self.uncounted):
            yield f"Of those, {failed:,} failed."
        yield from self._extent()
        if verdict := self._search.verdict:
            yield from self._reversals(verdict.best)

    def _extent(self) -> Iterator[str]:
        for split in ("test", "val"):
            changes = [change for run in self.uncounted if (change := self._change(run, split)) is not None]
            if changes:
                extent = " to ".join(dict.fromkeys(signed(end).text for end in (min(changes), max(changes))))
                yield f"From the search to the rerun, {self._score_name(split)} changed by {extent} points."
                return

    def _reversals(self, best: GroupSummary) -> Iterator[str]:
        """Compare over all the fresh seeds that both have had, those in the verdict included."""
        complete = [run for run in self._ended if run.state == "complete"]
        ours = {run.draw: run for run in complete if run.params == best.params}
        pairs_by_rival = defaultdict[str, list[tuple[Run, Run]]](list)
        for run in complete:
            if run.draw in ours and run.params != best.params:
                pairs_by_rival[self._name(run)].append((run, ours[run.draw]))
        uncounted = {run.number for run in self.uncounted}
        for rival, pairs in pairs_by_rival.items():
            is_news = any(run.number in uncounted for pair in pairs for run in pair)
            if is_news and (leads := [*self._leads(pairs)]):
                seeds = "the one fresh seed" if len(pairs) == 1 else f"the {len(pairs)} fresh seeds"
                yield f"On {seeds} that both have had, {rival} is ahead of {best.name} {' and '.join(leads)}."

    def _leads(self, pairs: list[tuple[Run, Run]]) -> Iterator[str]:
        for split in _SPLITS:
            scores = [(self._score(theirs, split), self._score(ours, split)) for theirs, ours in pairs]
            both = [(theirs, ours) for theirs, ours in scores if theirs is not None and ours is not None]
            if both and float(percent(lead := compare([], split, scores=both).difference)) > 0:
                yield f"by {percent(lead)} in {self._score_name(split)}"

    def _change(self, run: Run, split: str) -> float | None:
        original = self._original(run)
        now, then = self._score(run, split), self._score(original, split) if original else None
        return None if now is None or then is None else now - then

    def _original(self, run: Run) -> Run | None:
        if run.source is not None:
            return self._trials[run.source]
        baselines = (record for record in self._search.current if record.role == "baseline")
        return next((each for each in baselines if each.params == run.params), None)

    def _score(self, run: Run, split: str) -> float | None:
        if not run.result:
            return None
        return objective(run) if split == "val" else tested(run, self._search)

    def _score_name(self, split: str) -> str:
        return f"{_SPLITS[split]} {metric(self._search, split)}"

    def _name(self, run: Run) -> str:
        return self._names.get(run.source) or subject(run)
