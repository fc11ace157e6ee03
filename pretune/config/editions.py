"""Editions let what a command means improve, while a search goes on with the meaning that it began with.

Edition 2 changed the shipped spaces, cleans text as each backbone's makers do, gives a data set one pixel range,
drops the parameters that a single epoch makes idle, has an earlier first rung, and confirms leaders that differ.
"""

import hashlib
from pathlib import Path

EDITION = 2
"""Raise it at the first such change after a release."""

EARLIER = "earlier"
"""Beside a search file, the folder of its earlier definitions. `NAME.N.yaml` was in force up to edition N."""


_REPLACED_BY = b"# Replaced by "
"""An earlier definition that begins so stands in only for the file with that digest, and not for one a user edited."""


def earlier_file(file: Path, edition: int) -> Path:
    return file.parent / EARLIER / f"{file.stem}.{edition}.yaml"


def definition_in(edition: int, file: Path, content: bytes) -> bytes:
    """Return what a search file, which has this content today, said in an edition."""
    kept = (earlier_file(file, last) for last in range(edition, EDITION))
    earlier = next((each.read_bytes() for each in kept if each.is_file()), content)
    is_edited = earlier.startswith(_REPLACED_BY) and not earlier.startswith(heading_for(content))
    return content if is_edited else earlier


def heading_for(content: bytes) -> bytes:
    """Return the first line of this file's earlier definitions. Comment lines and line endings do not count."""
    lines = [line for line in content.splitlines() if line and not line.lstrip().startswith(b"#")]
    return _REPLACED_BY + hashlib.sha256(b"\n".join(lines)).hexdigest()[:12].encode()
