"""The short hashes by which a user's code is known."""

import hashlib
from collections.abc import Mapping

Digests = dict[str, str]
"""By the name of each piece of some code."""


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def source_digest(source: bytes) -> str:
    """Return the same whatever the line endings are."""
    return digest(source.replace(b"\r\n", b"\n"))


def differing(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    """Name the pieces that differ, or that only one of the two has."""
    return sorted(name for name in {*one, *other} if one.get(name) != other.get(name))
