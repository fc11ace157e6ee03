"""Whole numbers that are spelt in two ways. A column turns from `7` to `7.0` once pandas finds a gap in it."""

import re
from collections.abc import Collection

from pretune.data.reading import Reading


def whole(text: str) -> str:
    """Return `7` for `7.0`, and any other text as it is."""
    match = re.fullmatch(r"(-?\d+)\.0+", text)
    return match[1] if match else text


def one_spelling(labels: Collection[str], reading: Reading) -> dict[str, str]:
    """Return what to call each label, so that a number is one class. The spelling that the user names wins."""
    spellings = {*labels, *reading.named}
    if reading.is_literal or len({*map(whole, spellings)}) == len(spellings):
        return {label: label for label in labels}
    named = {whole(name): name for name in sorted(reading.named)}
    return {label: label if label in reading.named else named.get(whole(label), whole(label)) for label in labels}
