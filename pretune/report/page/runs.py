"""What several sections ask of a search's records."""

from pretune.config.settings import Settings
from pretune.kinds import Value, spell
from pretune.report.sheets import Cell, Number
from pretune.runs.naming import brief
from pretune.runs.records import Record
from pretune.runs.rungs import rung_objectives
from pretune.runs.stored import StoredSearch


def baselines(search: StoredSearch, *, zero_shot: bool) -> list[Record]:
    complete = (record for record in search.records if (record.role, record.state) == ("baseline", "complete"))
    return [record for record in complete if (record.params["method"] == "zeroshot") == zero_shot]


def objective(record: Record) -> float:
    assert record.outcome
    return record.outcome.objective


def merit(record: Record, settings: Settings) -> tuple[int, int, float]:
    """The highest is best. A pruned trial's score is from an earlier epoch, and compares only within its rung."""
    if record.outcome is None:
        return 0, 0, 0
    if record.state == "pruned":
        return 1, max(rung_objectives(record, settings), default=0), objective(record)
    return 2, 0, objective(record)


def metric(search: StoredSearch) -> str:
    return "H" if search.validates_new else "balanced accuracy"


def value_cell(value: Value | None) -> Cell:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return Number(value, brief(value))
    return None if value is None else spell(value)
