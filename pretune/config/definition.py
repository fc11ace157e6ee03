"""The one definition of a search, from which every command that trains starts."""

import hashlib
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pretune.config.descriptions import Descriptions
from pretune.config.keys import apart_from, key_of, keyed
from pretune.config.settings import DEFAULTS, SETTINGS, Settings
from pretune.config.space import Choice, Space
from pretune.parts.core.identities import owners
from pretune.parts.core.registry import Registry

RUNS = Path("runs")


@dataclass(frozen=True)
class Definition:
    """All that a search or a training is asked to do: its settings, its space, and the user's parts and sentences."""

    name: str
    settings: Settings
    space: Space
    notes: Sequence[str] = ()
    given: frozenset[str] = frozenset()
    """The settings that were not left to their defaults."""
    searching: bool = True
    """Otherwise it is one training, of a space that has only fixed values."""
    warnings: Sequence[str] = ()
    """Those of the notes that a Python program hears too: the search is not what it may seem to be."""
    descriptions: Descriptions | None = None
    """What the file of that setting holds."""
    shipped: frozenset[str] = frozenset()
    """The keys whose values come from files that pretune ships."""

    @property
    def registry(self) -> Registry:
        return self.space.registry

    @property
    def backbones(self) -> list[str]:
        choice = self.space.searched.get("backbone")
        return [*map(str, choice.values)] if isinstance(choice, Choice) else [self.settings.backbone]

    def as_document(self, keys: Collection[str] | None = None) -> dict[str, Any]:
        """Return a search file that gives the same search, with every setting spelled out, or only some `keys`."""
        document: dict[str, Any] = {}
        for key, setting in SETTINGS.items():
            group, _, inner = key.partition(".")
            value = getattr(self.settings, setting.attribute)
            is_off = bool(inner) and group in SETTINGS and not getattr(self.settings, group)
            if value is None or is_off or key in self.space.searched or (keys is not None and key not in keys):
                continue
            if inner and not isinstance(document.get(group), dict):
                document[group] = {}
            document[group] = {**document[group], inner: value} if inner else value
        parameters = self.space.as_document().items()
        return {
            **document,
            "parameters": {name: each for name, each in parameters if keys is None or key_of(name) in keys},
        }

    def noting(self, notes: Sequence[str], *, warns: bool) -> Self:
        return replace(self, notes=[*notes, *self.notes], warnings=[*notes, *self.warnings] if warns else self.warnings)

    def identity(self) -> dict[str, Any]:
        """Return, by key, all that shapes the results."""
        return self.shaping_settings() | keyed(self.space.as_document())

    def shaping_settings(self) -> dict[str, Any]:
        shaping = {key: getattr(self.settings, each.attribute) for key, each in SETTINGS.items() if each.shapes_results}
        shaping["plugins"] = self.registry.digests() or None
        shaping["descriptions"] = self.descriptions and self.descriptions.digest
        return shaping

    def default_folder(self) -> Path:
        """Return a folder that is the same for the same search, however many trials are asked for."""
        # Without the defaults, so that a release that adds a setting still finds the folder.
        changed = {key: value for key, value in self.shaping_settings().items() if value != DEFAULTS.get(key)}
        chosen = apart_from(self.registry.parameters, changed) | self.space.as_document()
        if "plugins" in chosen:  # by name alone, so that a changed file meets its folder and is refused
            chosen["plugins"] = owners(chosen["plugins"])
        digest = hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:6]
        return RUNS / f"{self.folder_prefix}{_in_a_name(Path(self.settings.backbone).name)}-{digest}"

    @property
    def folder_prefix(self) -> str:
        data = "+".join(Path(data).stem for data in self.settings.sources)
        return f"{_in_a_name(self.name)}-{_in_a_name(data)}-"


def _in_a_name(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text)[:40]
