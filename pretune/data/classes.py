"""What the classes are called, and which of them are trained on."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal
from unicodedata import normalize

from pretune.errors import InputError, bullets, some, suggest

BaseClasses = Literal["half", "all"] | list[str]


@dataclass(frozen=True)
class Classes:
    """A data set's classes in the order that a run uses: the base classes, and then the new ones."""

    names: list[str]
    """What the model reads."""
    labels: list[int]
    """Each one's label in the data."""
    own: list[str]
    """What the data calls each."""
    base_count: int

    @property
    def base(self) -> list[str]:
        return self.names[: self.base_count]

    @property
    def new(self) -> list[str]:
        return self.names[self.base_count :]

    @property
    def as_published(self) -> bool:
        """Whether the names are the data's own, and the classes are cut in the middle or not at all."""
        halves = self.base_count == math.ceil(len(self.names) / 2) and self.labels == sorted(self.labels)
        return self.own == self.names and (halves or self.base_count in (0, len(self.names)))


def arrange(
    own: Sequence[str], class_names: Mapping[str, str], base_classes: BaseClasses, said: Mapping[str, str] | None = None
) -> Classes:
    """Rename a data set's classes, and put the base ones first. A list of those may use either name.

    The data may have `said` what its numbers stand for.
    """
    worded = {name: (said or {}).get(name, name) for name in own}
    given = {name: class_names.get(name) or class_names.get(worded[name]) for name in own}
    known = {*own, *worded.values()}
    problems = []
    # A map for a larger set of classes will do, as long as it leaves none of these out.
    unmapped, unknown = [name for name in own if not given[name]], [*class_names.keys() - known]
    if unmapped and unknown:
        problems += [f"class_names: {_unknown(key, unmapped)}" for key in sorted(unknown)[:3]]
        problems.append(f"class_names: to keep entries for other classes, give words for these too: {some(unmapped)}.")
    names = [given[name] or worded[name] for name in own]
    if isinstance(base_classes, str):
        base = set(range(len(own) if base_classes == "all" else math.ceil(len(own) / 2)))
    else:
        wanted, known = set(map(plain, base_classes)), set(map(plain, (*own, *names)))
        problems += [
            f"base_classes: {_unknown(key, [*own, *names])}" for key in base_classes if plain(key) not in known
        ]
        base = {label for label, name in enumerate(own) if {plain(name), plain(names[label])} & wanted}
    if problems:
        raise InputError(f"The settings name classes that the data does not have:{bullets(problems, 20)}")
    return base_first(own, names, base)


def base_first(own: Sequence[str], names: Sequence[str], base: set[int]) -> Classes:
    labels = sorted(range(len(own)), key=lambda label: label not in base)
    return Classes([names[label] for label in labels], labels, [own[label] for label in labels], len(base))


def tidy(name: str) -> str:
    """Return a name in one spelling, however its accents and spaces were typed."""
    return " ".join(normalize("NFC", name).split())


def is_code(name: str) -> bool:
    """Tell whether a class is called by a number or a WordNet id, which tell the model nothing."""
    return bool(re.fullmatch(r"n?\d+|\d+\.0+", name))


def words(name: str) -> str:
    """Return a class name as it goes into a sentence. The published code cleans it no further."""
    return name.replace("_", " ")


def plain(name: str) -> str:
    """Return what is left of a name without its case, spacing and underscores."""
    return " ".join(words(name).casefold().split())


def alike_warnings(names: Sequence[str], reading: Callable[[str], Hashable] = plain) -> list[str]:
    groups = defaultdict(list)
    for name in names:
        groups[reading(name)].append(f"'{name}'")
    alike = [" = ".join(group) for group in groups.values() if len(group) > 1]
    if not alike:
        return []
    return [
        f"These names tokenise alike, so no prompt can tell their classes apart: {some(alike)}. "
        "If they are one class, spell it one way. If not, give them other words."
    ]


def _unknown(key: str, names: Sequence[str]) -> str:
    return f"there is no class '{key}'. {suggest(key, names)}"
