"""`pretune reproduce` runs these tables of the papers. Each is a search file under `search_spaces/tables/`, with its
`published` figures, so `pretune search --space tables/main` runs one too.

The published figures are given as they were printed, slips included. If the data, the backbone or any setting is not
the paper's, or a run failed, the output says `NOT COMPARABLE` and gives the reason. Where a paper has figures for each
data set, you may run only some of them. A published average is shown only for the paper's own list of data sets.

`single-layer` runs on 11 data sets. `cross-dataset` and `domain-shift` share their training, which is of MaPLe and QNet
on all of ImageNet. `--target` replaces the data that they score on, and each command computes those scores anew.
"""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from pretune.config.definition import Definition
from pretune.config.layers import SHIPPED
from pretune.config.request import load_definition
from pretune.config.rows import AVERAGE
from pretune.data.benchmarks import benchmark_name
from pretune.data.sources import find_source
from pretune.errors import InputError, suggest
from pretune.kinds import spell

# A result's provenance judges these by what they turn out to be.
_JUDGED_LATER = ("data", "backbone", "views", "augment", "resize")


@dataclass(frozen=True)
class PublishedTable:
    """A table of a paper, and the search file that runs it."""

    name: str
    title: str
    source: str
    remarks: list[str]
    grid: str | None = None
    targets: list[str] = field(default_factory=list)
    """Other data that the prompts are scored on."""

    @property
    def file(self) -> Path:
        return SHIPPED / "tables" / f"{self.grid or self.name}.yaml"

    @property
    def data_with_figures(self) -> list[str]:
        published = load_definition(self.file, {}).settings.published or {}
        return [*dict.fromkeys(data for row in published.values() for data in row)]


TABLES = {
    name: PublishedTable(name, **entry)
    for name, entry in tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")).items()
}


def find_table(name: str) -> PublishedTable:
    if name not in TABLES:
        raise InputError(f"There is no published table '{name}'. {suggest(name, TABLES)}")
    return TABLES[name]


@dataclass(frozen=True)
class TableRequest:
    """A published table with the user's changes, resolved into the search that runs it."""

    table: PublishedTable
    definition: Definition
    targets: list[str]
    folder: Path

    @classmethod
    def of(cls, name: str, overrides: Mapping[str, object], targets: list[str] | None, out: Path | None = None) -> Self:
        from pretune.search.resolving import resolve  # which `--help` should not wait for

        table = find_table(name)
        definition, folder = resolve(table.file, overrides, out)
        if not definition.settings.is_grid:
            raise InputError(
                f"A table is a grid. To search its space, use: pretune search --space tables/{definition.name}"
            )
        if targets and not table.targets:
            raise InputError(f"--target is for the tables that score prompts on other data, and {name} does not.")
        if table.targets and definition.settings.sources[1:]:
            raise InputError(f"{name} trains on one data set. Give one --data, and the others as --target.")
        if not definition.settings.published:  # as in a search that an earlier release began
            published = load_definition(table.file, {"data": definition.settings.sources}).settings.published
            definition = replace(definition, settings=replace(definition.settings, published=published))
        request = cls(table, definition, [*dict.fromkeys(targets or table.targets)], folder)
        for source in (*definition.settings.sources, *request.targets):  # now, and not after hours of training
            find_source(source)
        return request

    @property
    def as_published(self) -> Definition:
        return load_definition(self.table.file, {})

    @property
    def on_the_papers_data(self) -> bool:
        """Whether an average over the data sets is over the same ones as the paper's."""
        return sorted(map(benchmark_name, self.definition.settings.sources)) == sorted(
            self.as_published.settings.sources
        )

    @property
    def has_the_papers_figures(self) -> bool:
        """Whether the paper ran this very list of data sets, or gives figures for each of them apart."""
        ours = set(map(benchmark_name, self.definition.settings.sources))
        return self.on_the_papers_data or ours <= {*self.table.data_with_figures} - {AVERAGE}

    def changes(self) -> Iterator[str]:
        theirs, ours = self.as_published.identity(), self.definition.identity()
        if ours["precision"] == "float32":  # never less exact than what the papers used
            ours["precision"] = theirs["precision"]
        for key in {**theirs, **ours}:
            if key not in _JUDGED_LATER and ours.get(key) != theirs.get(key):
                yield f"{key}={spell(ours.get(key))}"
