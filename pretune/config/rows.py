"""A table's named rows: what was typed for them and for the published figures, and what each of them runs."""

import json
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Self

from pretune.config.keys import advice_for
from pretune.config.layers import read_parameter, read_single
from pretune.config.settings import SETTINGS, Settings
from pretune.config.space import Choice, Range, Space
from pretune.config.yaml_tree import Node
from pretune.data.benchmarks import benchmark_name
from pretune.data.classes import tidy
from pretune.data.draw import Draw, Shots
from pretune.data.sources import dataset_names
from pretune.errors import InputError
from pretune.features.needs import VARIED
from pretune.kinds import FigureMap, OneOf, Real, RowMap, Value, spell
from pretune.parts.core.bytecode import digest
from pretune.parts.core.parameter import Params
from pretune.parts.core.registry import Registry

AVERAGE = "average"
DATA, SEARCH = "data", "search"
"""The keys of a row that are no parameters."""

_SCOPES = OneOf(("together", "each"))

ByData = dict[str, Params]


@dataclass(frozen=True)
class RowSearch:
    """The search for one row's configuration at one number of shots, on all the data sets or `only` on one."""

    arm: str
    """What its candidates are known by. It changes with the row's values, and not with its name."""
    only: str | None
    """The one data set that it is for, if it is not for all."""
    shots: Shots
    """The most training images that it draws from each class."""
    parameters: dict[str, Any]
    """Its space, as a search file has it."""
    data: ByData
    """By data set, the values that take the place of a candidate's there."""
    size: int
    """How many candidates it gets: `trials`, unless it has fewer configurations."""

    def by_data(self, params: Params, datasets: list[str], registry: Registry) -> ByData:
        """Return a candidate's configuration on each data set, if some have values of their own."""
        given = {name: params[name] for name in self.parameters if name in params}
        given = Space.of_document(self.parameters).fixed | given
        return {name: registry.configure(given | self.data.get(name, {})) for name in datasets} if self.data else {}


@dataclass(frozen=True)
class TableRow:
    """One line of a table. A listed row gives one for each value of the lists under `parameters`."""

    name: str
    """What the tables call it."""
    listed: str
    """The name of the listed row that it comes from."""
    parameters: dict[str, Any]
    """Those that it has on every data set, as a search file has them."""
    data: ByData
    """By data set, the values that take their place there."""
    is_for_each: bool = False
    """Whether its search finds a configuration for each data set."""
    configurations: ByData = field(default_factory=dict)
    """By data set, unless it is a search. Like the next, these are filled in for a manifest."""
    searches: list[RowSearch] = field(default_factory=list)
    """Its searches, if it is one."""

    @property
    def is_search(self) -> bool:
        return bool(Space.of_document(self.parameters).searched)

    def space(self, registry: Registry, dataset: str = "") -> Space:
        return Space.of_document(self.parameters | self.data.get(dataset, {}), registry)

    def spaces(self, registry: Registry) -> list[Space]:
        return [self.space(registry, dataset) for dataset in ("", *self.data)]

    def planned(
        self, settings: Settings, datasets: list[str], registry: Registry, fill: Callable[[Params], Params]
    ) -> Self:
        """Return it with all that a plan needs, which runs no plugin."""
        if not self.is_search:
            fixed = {name: fill(registry.configure(self.space(registry, name).fixed)) for name in datasets}
            return replace(self, configurations=fixed)
        scopes: list[str | None] = [*datasets] if self.is_for_each else [None]
        every = dict.fromkeys(draw.shots for draw in settings.draws)
        return replace(self, searches=[self._search(settings, registry, *each) for each in product(scopes, every)])

    def _search(self, settings: Settings, registry: Registry, only: str | None, shots: Shots) -> RowSearch:
        space, data = self.space(registry, only or ""), {} if only else self.data
        how = settings.sampler, settings.asha, settings.first_rung, settings.reduction, settings.seed
        arm = digest(json.dumps([space.as_document(), data, only, shots, how], sort_keys=True).encode())
        return RowSearch(arm, only, shots, space.as_document(), data, space.count(settings.trials))


def search_draws(settings: Settings) -> list[Draw]:
    """Return those that rows are searched on. They do not depend on `seeds`, so that more seeds repeat no search."""
    return [*dict.fromkeys(Draw(draw.shots, settings.seed) for draw in settings.draws)]


def names_of(source: str, name: str) -> set[str]:
    """Return what a file may call a data set, whose results are stored under this name."""
    return {name, *dataset_names([source]), benchmark_name(source)}


def rows_of(listed: Mapping[str, dict[str, Any]], shared: Space, sources: Mapping[str, str]) -> Iterator[TableRow]:
    """Give each listed row the `shared` values that apply to it. The `sources` are by their data sets' names."""
    for name, values in listed.items():
        own = {key: value for key, value in values.items() if key not in (DATA, SEARCH)}
        by_key = values.get(DATA, {})
        keys = {
            dataset: sorted(by_key.keys() & names_of(source, dataset), key=dataset.__ne__)
            for dataset, source in sources.items()
        }
        data = {dataset: by_key[found[0]] for dataset, found in keys.items() if found}
        lists = {
            key: each.values for key, each in shared.searched.items() if isinstance(each, Choice) and key not in own
        }
        rows: dict[str, TableRow] = {}
        for choice in product(*lists.values()):
            parameters = shared.as_document() | dict(zip(lists, choice, strict=True)) | own
            row = _without_idle(TableRow(name, name, parameters, data, values.get(SEARCH) == "each"), shared.registry)
            marks = [f"{key}={spell(row.parameters[key])}" for key in lists if key in row.parameters and lists[key][1:]]
            title = ", ".join([name, *marks])
            rows[title] = replace(row, name=title)
        yield from rows.values()


def _without_idle(row: TableRow, registry: Registry) -> TableRow:
    idle = set.intersection(*({*space.idle()} for space in row.spaces(registry)))
    return replace(row, parameters={key: value for key, value in row.parameters.items() if key not in idle})


def read_rows(node: Node, registry: Registry) -> dict[str, dict[str, Any]]:
    if not (isinstance(node.value, dict) and node.value):
        hint = " Write each as 'NAME: {...}', without a dash." if isinstance(node.value, list) else ""
        raise InputError(f"it must be {RowMap()}.{hint}")
    rows = {}
    for name, item in node.value.items():
        try:
            if not tidy(name) or tidy(name) in rows:
                raise InputError("each row needs a name of its own.")
            rows[tidy(name)] = _read_row(item, registry)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
    return rows


def _read_row(node: Node, registry: Registry) -> dict[str, Any]:
    typed = dict(_entries(node, "a map of parameters, such as {method: coop, epochs: 20}"))
    by_data, scope = typed.pop(DATA, None), typed.pop(SEARCH, None)
    row = _read_values(typed, registry)
    if scope:
        row[SEARCH] = read_single(scope, _SCOPES)
    for dataset, item in _entries(by_data, "a map such as data: {eurosat: {epochs: 20}}").items() if by_data else ():
        values = _read_values(_entries(item, f"a map such as data: {{{dataset}: {{epochs: 20}}}}"), registry)
        if searched := [*Space.of_document(values).searched]:
            raise InputError(f"{dataset}: {searched[0]}: give one value. To search it, list it in the row itself.")
        row.setdefault(DATA, {})[dataset] = values
    return row


def _read_values(typed: Mapping[str, Node], registry: Registry) -> dict[str, Any]:
    fixed: dict[str, Value] = {}
    searched: dict[str, Choice | Range] = {}
    for name, node in typed.items():
        if name in VARIED:
            raise InputError(
                f"{name} is the same for all the rows. List its values at the top, to run each row on each."
            )
        if name not in registry.parameters:
            advice = (
                "Move it to the top." if name in SETTINGS else advice_for(name, [*registry.parameters, DATA, SEARCH])
            )
            raise InputError(f"{name} is no parameter. {advice}")
        try:
            value = read_parameter(node, registry.parameters[name].kind)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        if isinstance(value, Range) or (isinstance(value, Choice) and value.values[1:]):
            searched[name] = value
        else:
            fixed[name] = value.values[0] if isinstance(value, Choice) else value
    return Space(fixed, searched, registry).as_document()


def read_published(node: Node) -> dict[str, dict[str, list[float | None]]]:
    def figures(item: Node) -> list[float | None]:
        items = item.value if isinstance(item.value, list) else [item]
        if len(items) not in (1, 3):
            raise InputError(f"it must be {FigureMap()}. Write null for a figure that you lack.")
        return [None if each.value is None else float(read_single(each, Real(0, at_most=100))) for each in items]

    rows = _entries(node, FigureMap()).items()
    return {tidy(key): {data: figures(item) for data, item in _entries(row, FigureMap()).items()} for key, row in rows}


def values_in(key: str) -> dict[str, str]:
    """Return those that a key of `published` asks for. It has none if it is a row's name."""
    try:
        pairs = [word.partition("=") for word in shlex.split(key)]
    except ValueError:
        return {}
    return {name: value for name, _, value in pairs} if all(equals for _, equals, _ in pairs) else {}


def _entries(node: Node, wanted: object) -> dict[str, Node]:
    if not isinstance(node.value, dict):
        raise InputError(f"it must be {wanted}.")
    return node.value
