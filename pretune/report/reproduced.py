"""A reproduced table beside the published one."""

from pretune.published.reproduction import Row
from pretune.report.sheets import Cell, Sheet
from pretune.results import Score


def reproduction_sheet(rows: list[Row]) -> Sheet:
    """Group the rows by data set, as papers do, and leave out the columns that have nothing to say."""
    order = [*dict.fromkeys(row.data for row in rows)]
    rows = sorted(rows, key=lambda row: order.index(row.data))
    published = [row.published or Score() for row in rows]
    has_shots = len({row.shots for row in rows} - {None}) > 1
    columns: dict[str, list[Cell]] = {
        "Data": [row.data for row in rows],
        "Configuration": [row.name for row in rows],
        "Shots": [row.shots if has_shots else None for row in rows],
        "Runs": [row.runs for row in rows],
        "Accuracy": [row.accuracy for row in rows],
        "Base": [row.base for row in rows],
        "New": [row.new for row in rows],
        "H": [row.h for row in rows],
        "Mean\nof Hs": [row.mean_of_hs for row in rows],
        "Paper\nBase": [score.base for score in published],
        "Paper\nNew": [score.new for score in published],
        "Paper\nH": [score.h for score in published],
    }
    kept = {heading: cells for heading, cells in columns.items() if any(cell is not None for cell in cells)}
    return Sheet([*kept], [[*cells] for cells in zip(*kept.values(), strict=True)])
