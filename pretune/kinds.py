"""The kinds of value that settings and parameters take.

Every value arrives as the text that the user typed, and its declared kind reads it. So `1e-3` is a number and
`no` is a word wherever a number or a word is wanted, whatever YAML would have guessed.
"""

import json
import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pretune.errors import InputError, suggest

Value = bool | int | float | str
SettingValue = Value | Sequence[Value] | dict[str, Any] | list[dict[str, Value]]


class Kind(Protocol):
    """The values that a setting or a parameter allows: how to read one, and how to describe them."""

    def parse(self, text: str) -> Value:
        """Read a value, or raise `InputError`."""

    def __str__(self) -> str:
        """Say which values are allowed, as a noun phrase."""


def _refusal(kind: Kind, text: str, hint: str = "") -> InputError:
    return InputError(f"got '{text}', but it must be {kind}. {hint}".strip())


def _read_number(kind: Kind, text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        hint = "Write decimals with a point, and choices in brackets: [1, 2]." if "," in text else ""
        raise _refusal(kind, text, hint) from None
    if not math.isfinite(number):
        raise _refusal(kind, text)
    return number


@dataclass(frozen=True)
class Integer:
    """A whole number between two bounds, or perhaps one word in its place, such as `all`."""

    low: int
    high: int
    or_word: str | None = None

    def parse(self, text: str) -> Value:
        if text.lower() == self.or_word:
            return text.lower()
        number = _read_number(self, text)
        if not number.is_integer() or not self.low <= number <= self.high:
            raise _refusal(self, text)
        return int(number)

    def __str__(self) -> str:
        return f"a whole number from {self.low} to {self.high}" + (f", or {self.or_word}" if self.or_word else "")


@dataclass(frozen=True)
class Real:
    """A finite number within bounds, or perhaps one word in its place, such as `auto`."""

    low: float
    low_allowed: bool = True
    below: float = math.inf
    at_most: float = math.inf
    or_word: str | None = None

    def parse(self, text: str) -> Value:
        if text.lower() == self.or_word:
            return text.lower()
        number = _read_number(self, text)
        is_too_low = number < self.low or (number == self.low and not self.low_allowed)
        if is_too_low or number >= self.below or number > self.at_most:
            raise _refusal(self, text)
        return number

    def __str__(self) -> str:
        text = f"a number {'of at least' if self.low_allowed else 'above'} {self.low:g}"
        if self.below < math.inf:
            text += f" and below {self.below:g}"
        if self.at_most < math.inf:
            text += f" and at most {self.at_most:g}"
        return text + (f", or {self.or_word}" if self.or_word else "")


@dataclass(frozen=True)
class Flag:
    """True or false, which may also be typed as yes or no, or as on or off."""

    def parse(self, text: str) -> Value:
        if text.lower() in ("true", "yes", "on"):
            return True
        if text.lower() in ("false", "no", "off"):
            return False
        raise _refusal(self, text)

    def __str__(self) -> str:
        return "true or false"


@dataclass(frozen=True)
class OneOf:
    """A name from a known set, typed in any letter case."""

    names: Collection[str]

    def parse(self, text: str) -> Value:
        if text.lower() not in self.names:
            raise InputError(f"'{text}' is not known. {suggest(text, self.names)}")
        return text.lower()

    def __str__(self) -> str:
        return "one of " + ", ".join(self.names)


@dataclass(frozen=True)
class Text:
    """Text that is kept as it was typed, if it passes a test. By default it must not be empty."""

    description: str
    accepts: Callable[[str], bool] = bool

    def parse(self, text: str) -> Value:
        if not self.accepts(text):
            raise _refusal(self, text)
        return text

    def __str__(self) -> str:
        return self.description


class Duration:
    """A time span, read as seconds."""

    def parse(self, text: str) -> Value:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) *([smhd]?)", text.lower())
        if not match or not float(match[1]):
            raise _refusal(self, text)
        return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]

    def __str__(self) -> str:
        return "a time such as 90s, 45m or 2h"


@dataclass(frozen=True)
class Several:
    """A list of values of one kind. As with the kinds below, only a setting can be of this kind."""

    kind: Kind
    or_one: bool = True
    """If so, one value stands for itself, in a list or not."""

    def parse(self, text: str) -> Value:
        return self.kind.parse(text)

    def __str__(self) -> str:
        return f"{self.kind}; or a list of these" if self.or_one else f"a list, each {self.kind}"


@dataclass(frozen=True)
class NameList:
    """A list of class names, or one of some words."""

    words: tuple[str, ...]

    def parse(self, text: str) -> Value:
        if text.lower() not in self.words:
            raise _refusal(self, text, "Write a list in brackets: [cat, dog].")
        return text.lower()

    def __str__(self) -> str:
        return f"{', '.join(self.words)}, or a list of classes"


class Span:
    """A lower and a higher number, or the word `each`."""

    def parse(self, text: str) -> Value:
        if text.lower() != "each":
            raise _refusal(self, text)
        return "each"

    def __str__(self) -> str:
        return "two numbers in brackets, the lower first, such as [0, 4095], or each"


class FileList:
    """The paths of some Python files, always written as a list."""

    def parse(self, text: str) -> Value:
        raise _refusal(self, text)

    def __str__(self) -> str:
        return "a list of Python files, such as [my_encoder.py]"


class NameMap:
    """The words that the model should read for each of the data's class names."""

    def parse(self, text: str) -> Value:
        raise _refusal(self, text)

    def __str__(self) -> str:
        return "a map such as {n01440764: tench}"


class Configurations:
    """Some configurations, each with values for some of the searched parameters."""

    def parse(self, text: str) -> Value:
        raise _refusal(self, text)

    def __str__(self) -> str:
        return "a list of maps, such as [{lr: 0.002, encoder: mlp}]"


class RowMap:
    """A table's rows, by name."""

    def parse(self, text: str) -> Value:
        raise _refusal(self, text)

    def __str__(self) -> str:
        return "a map from each row's name to its values, such as {CoOp: {method: coop}}"


class FigureMap:
    """Somebody else's scores, by row and by data set."""

    def parse(self, text: str) -> Value:
        raise _refusal(self, text)

    def __str__(self) -> str:
        return "a map such as {CoOp: {eurosat: [91.5, 54.4, 68.3]}}, with Base, New and H, or with one accuracy"


def spell(value: SettingValue | None) -> str:
    """Write a value as a search file would."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return str(value).lower() if isinstance(value, bool) else str(value)
