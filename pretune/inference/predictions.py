"""What the user asks of a finished prompt, and what it makes of an image. This imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pretune.config.definition import Definition
from pretune.config.request import load_definition
from pretune.errors import InputError

if TYPE_CHECKING:
    from pretune.model.prompt import Prompt

USUAL_FALSE_ALARMS = 0.05

EVALUATION_KEYS = (
    "base_classes",
    "class_names",
    "columns",
    "group_level",
    "layout",
    "literal",
    "near_copies",
    "pixel_range",
    "skip_broken",
    "test_shots",
)


@dataclass(frozen=True)
class Prediction:
    """What a prompt makes of one image."""

    label: str
    """The likeliest class."""
    probabilities: dict[str, float]
    """The probability of each class by name, in the order of the classes. With `--top` it has only the likeliest few,
    from the highest down.
    """
    trained: bool | None
    """Whether the prompt was trained on the label's class. It is `null` if it was imported without names."""
    confidence: float
    """The label's probability."""
    unknown: bool | None
    """Whether the image is like none of the classes. Only a classifier can tell, and only of classes that it knows."""


@dataclass(frozen=True)
class PredictOptions:
    """The names to choose among, and the form of the answer."""

    names: list[str]
    top: int | None = None
    false_alarms: float = USUAL_FALSE_ALARMS
    """The share of the classes' own images that may be called unknown."""

    def __post_init__(self) -> None:
        if self.top is not None and self.top < 1:
            raise InputError(f"top is {self.top}, but it counts classes. Give 1 or more.")


def false_alarm_rate(share: float | None, prompt: "Prompt") -> float:
    """Return the share that the user gave, once it is checked, or else the usual one."""
    if share is None:
        return USUAL_FALSE_ALARMS
    if not prompt.calibration:
        raise InputError(
            "This prompt cannot tell unknown images, and so raises no false alarms. Leave that rate out, or make a "
            "classifier with pretune search --space classifier."
        )
    if not 0 <= share < 1:
        raise InputError(f"The rate of false alarms is {share:g}, but it is a share below 1. For 5%, give 0.05.")
    return share


def evaluation_definition(data: str | Path, overrides: Mapping[str, object]) -> Definition:
    if others := [key for key in overrides if key.partition(".")[0] not in EVALUATION_KEYS]:
        raise InputError(f"evaluate has no use for {', '.join(others)}. It takes {', '.join(EVALUATION_KEYS)}.")
    return load_definition(None, {**overrides, "data": data}, searching=False)
