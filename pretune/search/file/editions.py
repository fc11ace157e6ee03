"""Editions let what a command means improve, while a search goes on with the meaning that it began with.

Edition 2 changed the shipped spaces, cleans text as each backbone's makers do, gives a data set one pixel range, and
drops the parameters that a single epoch makes idle.
"""

from pathlib import Path

EDITION = 2
"""Raise it at the first such change after a release."""

EARLIER = "earlier"
"""Beside a search file, the folder of its earlier definitions. `NAME.N.yaml` was in force up to edition N."""


def earlier_file(file: Path, edition: int) -> Path:
    return file.parent / EARLIER / f"{file.stem}.{edition}.yaml"


def definition_in(edition: int, file: Path) -> Path:
    """Return the file that holds what a search file said in an edition."""
    kept = (earlier_file(file, last) for last in range(edition, EDITION))
    return next((each for each in kept if each.is_file()), file)
