"""A published table as the user asked for it, and how that differs from what the paper ran."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pretune.config.definition import Definition
from pretune.config.request import load_definition
from pretune.data.benchmarks import BENCHMARKS
from pretune.data.sources import find_source
from pretune.errors import InputError
from pretune.kinds import spell
from pretune.published.tables import AVERAGE, PublishedTable, find_table
from pretune.search.resolving import resolve

# A result's provenance judges these by what they turn out to be.
_JUDGED_LATER = ("data", "backbone", "views", "augment", "resize")
_BY_FOLDER = {each.folder: each.name for each in BENCHMARKS.values()}


@dataclass(frozen=True)
class TableRequest:
    """A published table with the user's changes, resolved into the search that runs it."""

    table: PublishedTable
    definition: Definition
    targets: list[str]
    folder: Path

    @classmethod
    def of(cls, name: str, overrides: Mapping[str, object], targets: list[str] | None, out: Path | None = None) -> Self:
        table = find_table(name)
        definition, folder = resolve(table.file, overrides, out)
        if definition.settings.sampler != "grid":
            raise InputError(
                f"A table is a grid. To search its space, use: pretune search --space tables/{definition.name}"
            )
        if targets and not table.targets:
            raise InputError(f"--target is for the tables that score prompts on other data, and {name} does not.")
        if table.targets and definition.settings.sources[1:]:
            raise InputError(f"{name} trains on one data set. Give one --data, and the others as --target.")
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
        return self.on_the_papers_data or ours <= self.table.figures.keys() - {AVERAGE}

    def changes(self) -> Iterator[str]:
        theirs, ours = self.as_published.identity(), self.definition.identity()
        if ours["precision"] == "float32":  # never less exact than what the papers used
            ours["precision"] = theirs["precision"]
        for key in {**theirs, **ours}:
            if key not in _JUDGED_LATER and ours.get(key) != theirs.get(key):
                yield f"{key}={spell(ours.get(key))}"


def benchmark_name(source: str) -> str:
    """Return the benchmark that some data goes by the name of. Its provenance says whether it is the real thing."""
    path = Path(source)
    name = (path.parent if path.suffix == ".json" else path).name.lower()
    return _BY_FOLDER.get(name, name)
