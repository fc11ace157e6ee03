"""Each row's group: the patient, the video or whatever else its image shares with others."""

from pretune.data.tables.columns import Columns
from pretune.data.tables.headings import names_a_group
from pretune.data.unlabelled import is_no_value
from pretune.data.whole_numbers import whole


def take_groups(columns: Columns) -> list[str]:
    """A row without a group has an empty one."""
    if not columns.reading.group:
        return [""] * len(columns.grid.rows)
    cells = columns.take(columns.given("group", columns.reading.group))
    groups = {cell: "" if is_no_value(cell) else whole(cell) for cell in set(cells)}
    return [groups[cell] for cell in cells]


def group_notes(columns: Columns) -> list[str]:
    """Point out a column that nothing has taken, if it plainly names groups."""
    grid = columns.grid
    named = [at for at in columns.free if names_a_group(grid.name(at))]
    for at in [] if columns.reading.group else named:
        cells = [cell for cell in grid.column(at) if not is_no_value(cell)]
        if 1 < len(set(cells)) < len(cells):
            return [
                f"Several images share their '{grid.name(at)}', and would flatter the scores if some were trained on "
                f"and others scored. To keep them together, use {columns.advice('group', at)}."
            ]
    return []
