"""`pretune reproduce` runs these tables of the papers. Each is a grid file under `search_spaces/tables/`.

The published figures are given as they were printed, slips included. If the data, the backbone or any setting is not
the paper's, or a run failed, the output says `NOT COMPARABLE` and gives the reason. Where a paper has figures for each
data set, you may run only some of them. A published average is shown only for the paper's own list of data sets.

`single-layer` runs on 11 data sets. `cross-dataset` and `domain-shift` share their training, which is of MaPLe and QNet
on all of ImageNet. `--target` replaces the data that they score on, and each command computes those scores anew.
"""

import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pretune.config.layers import SHIPPED
from pretune.errors import InputError, suggest
from pretune.results import Score

AVERAGE = "average"


@dataclass(frozen=True)
class PublishedTable:
    """A table of a paper: the grid that runs it, and the figures that were printed."""

    name: str
    title: str
    source: str
    remarks: list[str]
    grid: str | None = None
    targets: list[str] = field(default_factory=list)
    """Other data that the prompts are scored on."""
    rows: list[dict[str, Any]] = field(default_factory=list)
    figures: dict[str, list[list[float]]] = field(default_factory=dict)

    @property
    def file(self) -> Path:
        return SHIPPED / "tables" / f"{self.grid or self.name}.yaml"

    def score(self, configuration: Mapping[str, object], data: str) -> Score | None:
        """Return what the paper printed for a configuration, on a benchmark or on `AVERAGE`."""
        for row, figures in zip(self.rows, self.figures.get(data, []), strict=False):
            if all(configuration.get(name) == value for name, value in row.items()):
                return Score(*(None if math.isnan(figure) else figure for figure in figures))
        return None


TABLES = {
    name: PublishedTable(name, **entry)
    for name, entry in tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")).items()
}


def find_table(name: str) -> PublishedTable:
    if name not in TABLES:
        raise InputError(f"There is no published table '{name}'. {suggest(name, TABLES)}")
    return TABLES[name]
