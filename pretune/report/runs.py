"""What the page and the terminal both ask of a search's runs, and of a space that may have been edited."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard, cast

from pretune.config.settings import Settings
from pretune.config.space import Choice, Dimension, Range, Space
from pretune.decision.budget import rung_objectives
from pretune.decision.search import Search
from pretune.decision.verdict import Metric
from pretune.errors import some
from pretune.formatting import SCORE_HEADINGS, SCORE_NAMES
from pretune.kinds import Value, spell
from pretune.parts.core.parameter import Params
from pretune.report.sheets import Cell, Number
from pretune.store.run import Run, brief, fitted, settings_text, subject

RULED_OUT = "ruled out"
STATES = ("complete", "pruned", "failed", RULED_OUT, "running")


def baselines(search: Search, *, zero_shot: bool) -> list[Run]:
    complete = (run for run in search.current if (run.role, run.state) == ("baseline", "complete"))
    return [run for run in complete if (run.params["method"] == "zeroshot") == zero_shot]


def objective(run: Run) -> float:
    """Return the validation score that a run is ranked by, without its tie-break."""
    assert run.result
    return run.result.validated


def tested(run: Run, search: Search) -> float | None:
    """Return the objective's counterpart on test images. A trial that ran on folds has its refit's, if any."""
    whole = fitted(run, search.runs)
    return whole.result.on_test(search.settings.objective) if whole and whole.result else None


def merit(run: Run, settings: Settings) -> tuple[int, int, float]:
    """The highest is best. A pruned trial's score is from an earlier epoch, and compares only within its rung."""
    if run.result is None:
        return 0, 0, 0
    if run.state == "pruned":
        return 1, max(rung_objectives(run, settings), default=0), run.result.objective
    return 2, 0, run.result.objective


def metric(search: Search, split: str = "val") -> str:
    """Name the objective within a sentence."""
    return SCORE_NAMES[_metric(search, split)]


def heading(search: Search, split: str = "val") -> str:
    """Name the objective's column."""
    return f"{split.capitalize()} {SCORE_HEADINGS[_metric(search, split)]}"


def _metric(search: Search, split: str) -> Metric:
    if split == "val":
        return cast(Metric, search.val_metric)
    return "balanced" if search.on_all_classes else cast(Metric, search.settings.objective)


def state_of(run: Run) -> str:
    """Tell a run that was above `max_gflops` from one that went wrong."""
    return RULED_OUT if run.is_ruled_out else run.state


def count_states(trials: Iterable[Run]) -> Counter[str]:
    return Counter(map(state_of, trials))


def states_text(search: Search) -> str:
    states = count_states(run for run in search.runs if run.role == "trial")
    return ", ".join(f"{states[state]:,} {state}" for state in STATES if states[state]) or "none"


def ruled_out_remarks(search: Search) -> Iterator[str]:
    if names := [*dict.fromkeys(map(subject, _ruled_out(search)))]:
        yield f"Ruled out without training, by the limit of {search.settings.max_gflops:g} GFLOPs: {some(names)}."


def ruled_out_standings(search: Search) -> list[str]:
    """Return the names of those in the verdict that have no runs for that reason."""
    runs = _ruled_out(search)
    empty = [each for each in search.verdict.standings if not each.runs] if search.verdict else []
    return [each.name for each in empty if any(each.params == run.params for run in runs)]


def _ruled_out(search: Search) -> list[Run]:
    return [run for run in search.current if state_of(run) == RULED_OUT]


def value_cell(value: Value | None) -> Cell:
    if is_number(value):
        return Number(value, brief(value))
    return None if value is None else spell(value)


def is_edited(search: Search) -> bool:
    return len(search.manifest.spaces) > 1


def documents(search: Search) -> list[dict[str, Any]]:
    """Return each version's parameters, with the backbone or the augmentation that only later became a choice."""
    return [search.manifest.unvaried | version.parameters for version in search.manifest.spaces]


def whole_space(search: Search) -> Space:
    """Return a space that searches whatever any version, edit or portfolio has varied, over all its values."""
    if not (is_edited(search) or search.settings.portfolio):
        return search.space
    versions = [*map(Space.of_document, reversed(documents(search)))]
    versions += [Space(search.space.fixed | given, {}) for given in search.settings.portfolio or []]
    trials = [run.params for run in search.runs if run.role == "trial"]
    given = (name for version in versions for name in (*version.searched, *version.fixed))
    names = dict.fromkeys([*search.definition.varied, *given])
    searched = {name: _covering(name, versions, trials) for name in names if _has_varied(name, versions)}
    return Space({name: value for name, value in search.space.fixed.items() if name not in searched}, searched)


def given_up(params: Params, search: Search) -> list[str]:
    """Return the parameters whose values in this configuration an edit has taken out of the space."""
    if not is_edited(search) or search.settings.is_of_portfolio(params):
        return []
    space = search.space
    given = [each for each in (*space.searched, *space.fixed) if params.get(each) is not None]
    return [each for each in given if not space.holds(each, params[each])]


def outside_remarks(name: str, params: Params, search: Search) -> Iterator[str]:
    if outside := given_up(params, search):
        yield f"The latest version of the space no longer holds {name}, which has {settings_text(params, outside)}."


def is_number(value: Value | None) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _has_varied(name: str, versions: list[Space]) -> bool:
    return any(name in each.searched or each.fixed.get(name) != versions[0].fixed.get(name) for each in versions)


def _covering(name: str, versions: list[Space], trials: list[Params]) -> Dimension:
    """A parameter that was ever a range stays one, on the latest range's scale if its values allow."""
    values = [value for version in versions for value in _named_values(name, version)]
    values += [trial[name] for trial in trials if trial.get(name) is not None]
    ranges = [each for version in versions if isinstance(each := version.searched.get(name), Range)]
    if not ranges:
        return Choice(tuple(dict.fromkeys(values)))
    numbers = [value for value in values if is_number(value)]
    low, high = min(numbers), max(numbers)
    return Range(float(low) if ranges[0].is_real else low, high, ranges[0].log and low > 0)


def _named_values(name: str, space: Space) -> tuple[Value, ...]:
    if dimension := space.searched.get(name):
        return dimension.values if isinstance(dimension, Choice) else (dimension.low, dimension.high)
    return (space.fixed[name],) if name in space.fixed else ()
