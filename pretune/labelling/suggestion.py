"""What the user asks of labelling, and an image that it suggests. This imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass

from pretune.config.definition import Definition
from pretune.config.keys import SETTING_PREFIX
from pretune.config.request import load_definition
from pretune.errors import InputError

SCREEN, MOST_SUGGESTIONS = 12, 1000

LABELLING_KEYS = (
    "backbone",
    "class_names",
    "columns",
    "device",
    "encoders",
    "layout",
    "literal",
    "near_copies",
    "pixel_range",
    "precision",
)


@dataclass(frozen=True)
class Suggestion:
    """An image that is worth labelling."""

    path: str
    """The image's absolute path."""
    guess: str
    """The model's guess, which is `(none)` for none of the classes."""
    confidence: float
    """The probability that the model gives its guess. It is not calibrated."""
    picked: str
    """This is `chosen` if the model asks for the image, and `random` if chance does. Keep it in the table of labels."""


def labelling_definition(overrides: Mapping[str, object]) -> Definition:
    """Return that of the classifier's first head."""
    for key in overrides:
        if key.removeprefix(SETTING_PREFIX).partition(".")[0] not in LABELLING_KEYS:
            raise InputError(f"{key} has no effect on labelling, which takes {', '.join(LABELLING_KEYS)}. Remove it.")
    return load_definition("classifier", overrides, searching=False)


def checked_count(count: int) -> int:
    if not 1 <= count <= MOST_SUGGESTIONS:
        raise InputError(
            f"Ask for 1 to {MOST_SUGGESTIONS:,} images, not {count}. The choice is best when labels come back often."
        )
    return count
