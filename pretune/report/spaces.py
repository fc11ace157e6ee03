"""A space that may have been edited, as a report must see it: wide enough for the trials of every version."""

from collections.abc import Iterator
from typing import Any, TypeGuard

from pretune.config.space import Choice, Dimension, Range, Space
from pretune.decision.search import Search
from pretune.kinds import Value
from pretune.parts.core.parameter import Params
from pretune.store.run import settings_text


def is_edited(search: Search) -> bool:
    return len(search.manifest.spaces) > 1


def documents(search: Search) -> list[dict[str, Any]]:
    """Return each version's parameters, with the backbone or the augmentation that only later became a choice."""
    return [search.manifest.unvaried | version.parameters for version in search.manifest.spaces]


def whole_space(search: Search) -> Space:
    """Return a space that searches whatever any version searched or any edit changed, over all the values it had."""
    if not is_edited(search):
        return search.space
    versions = [*map(Space.of_document, reversed(documents(search)))]
    trials = [run.params for run in search.runs if run.role == "trial"]
    names = dict.fromkeys(name for version in versions for name in (*version.searched, *version.fixed))
    searched = {name: _covering(name, versions, trials) for name in names if _has_varied(name, versions)}
    return Space({name: value for name, value in search.space.fixed.items() if name not in searched}, searched)


def given_up(params: Params, search: Search) -> list[str]:
    """Return the parameters whose values in this configuration an edit has taken out of the space."""
    if not is_edited(search):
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
