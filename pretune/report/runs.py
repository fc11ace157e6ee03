"""What the page and the terminal both ask of a search's records."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import cast

from pretune.config.settings import Settings
from pretune.errors import some
from pretune.kinds import Value, spell
from pretune.parts.core.parameter import same_configuration
from pretune.report.cells import SCORE_HEADINGS, SCORE_NAMES
from pretune.report.sheets import Cell, Number
from pretune.runs.decision.verdict import Metric
from pretune.runs.naming import brief, subject
from pretune.runs.records import Record, ended_trials, fitted
from pretune.runs.rungs import rung_objectives
from pretune.runs.stored import StoredSearch

RULED_OUT = "ruled out"
STATES = ("complete", "pruned", "failed", RULED_OUT, "running")


def baselines(search: StoredSearch, *, zero_shot: bool) -> list[Record]:
    complete = (record for record in search.current if (record.role, record.state) == ("baseline", "complete"))
    return [record for record in complete if (record.params["method"] == "zeroshot") == zero_shot]


def objective(record: Record) -> float:
    """Return the validation score that a run is ranked by, without its tie-break."""
    assert record.outcome
    return round(record.outcome.objective, 2)


def tested(record: Record, search: StoredSearch) -> float | None:
    """Return the objective's counterpart on test images. A trial that ran on folds has its refit's, if any."""
    whole = fitted(record, search.records)
    if not (whole and whole.outcome):
        return None
    outcome = whole.outcome
    return outcome.balanced.test if outcome.balanced else getattr(outcome.test, search.settings.objective)


def merit(record: Record, settings: Settings) -> tuple[int, int, float]:
    """The highest is best. A pruned trial's score is from an earlier epoch, and compares only within its rung."""
    if record.outcome is None:
        return 0, 0, 0
    if record.state == "pruned":
        return 1, max(rung_objectives(record, settings), default=0), record.outcome.objective
    return 2, 0, record.outcome.objective


def metric(search: StoredSearch, split: str = "val") -> str:
    """Name the objective within a sentence."""
    return SCORE_NAMES[_metric(search, split)]


def heading(search: StoredSearch, split: str = "val") -> str:
    """Name the objective's column."""
    return f"{split.capitalize()} {SCORE_HEADINGS[_metric(search, split)]}"


def _metric(search: StoredSearch, split: str) -> Metric:
    if split == "val":
        return cast(Metric, search.val_metric)
    return "balanced" if search.on_all_classes else cast(Metric, search.settings.objective)


def state_of(record: Record) -> str:
    """Tell a run that was above `max_gflops` from one that went wrong."""
    return RULED_OUT if record.is_ruled_out else record.state


def count_states(trials: Iterable[Record]) -> Counter[str]:
    return Counter(map(state_of, trials))


def states_text(search: StoredSearch) -> str:
    states = count_states(record for record in search.records if record.role == "trial")
    return ", ".join(f"{states[state]:,} {state}" for state in STATES if states[state]) or "none"


def ruled_out_remarks(search: StoredSearch) -> Iterator[str]:
    if names := [*dict.fromkeys(map(subject, _ruled_out(search)))]:
        yield f"Ruled out without training, by the limit of {search.settings.max_gflops:g} GFLOPs: {some(names)}."


def ruled_out_standings(search: StoredSearch) -> list[str]:
    """Return the names of those in the verdict that have no runs for that reason."""
    runs = _ruled_out(search)
    empty = [each for each in search.verdict.standings if not each.runs] if search.verdict else []
    return [each.name for each in empty if any(same_configuration(each.params, run.params) for run in runs)]


def is_all_ruled_out(search: StoredSearch) -> bool:
    return {*count_states(ended_trials(search.records))} == {RULED_OUT}


def why_no_winner(search: StoredSearch) -> str:
    if is_all_ruled_out(search) and not search.unfinished:
        return "Every trial is above max_gflops. Add cheaper choices to the space, or raise the limit in another --out."
    return search.why_no_winner()


def _ruled_out(search: StoredSearch) -> list[Record]:
    return [record for record in search.current if state_of(record) == RULED_OUT]


def value_cell(value: Value | None) -> Cell:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return Number(value, brief(value))
    return None if value is None else spell(value)
