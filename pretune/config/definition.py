"""The one definition of a search, from which every command that trains starts, with the user's sentences for it."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pretune.config.keys import apart_from, key_of, keyed
from pretune.config.rows import TableRow, rows_of, search_draws
from pretune.config.settings import DEFAULTS, SETTINGS, USUAL_VIEWS, Settings
from pretune.config.space import Choice, Space
from pretune.config.yaml_tree import Node, parse_yaml, to_node
from pretune.data.classes import Classes, plain, tidy
from pretune.data.draw import Draw
from pretune.data.sources import dataset_names
from pretune.errors import InputError, bullets, cause_of, some
from pretune.features.needs import Variant
from pretune.parts.core.identities import owners
from pretune.parts.core.parameter import Params
from pretune.parts.core.registry import Registry
from pretune.parts.tuning import tunes_images

DESCRIPTIONS_FILE = "descriptions.json"
"""The name of a copy that travels with a job or an export."""

MAX_BYTES = 50_000_000
_MAX_SENTENCES = 1_000_000
_EXAMPLE = 'a map from each class\'s name to its sentences, such as {"cat": ["A small furry pet."]}'

RUNS = Path("runs")
_OF_A_TABLES_CELLS = ("data", "seeds", "shots", "plugins")


@dataclass(frozen=True)
class Descriptions:
    """Sentences about some classes, by the `plain` form of their names."""

    sentences: dict[str, list[str]]

    @classmethod
    def read(cls, path: Path) -> Self:
        problems: list[str] = []
        root = _parsed(path, problems).value
        if not (isinstance(root, dict) and root):
            raise InputError(f"{path} must be {_EXAMPLE}.")
        sentences: dict[str, list[str]] = {}
        for name, node in root.items():
            where = f"{path}:{node.line}" if node.line else str(path)
            key, items = plain(tidy(name)), node.value if isinstance(node.value, list) else [node]
            if key in sentences:
                problems.append(f"{where}: {name}: this class is listed twice. Join the two lists.")
            if any(isinstance(item.value, dict | list) for item in items):
                problems.append(f"{where}: {name}: each entry must be a sentence. Quote one that holds a colon.")
            sentences[key] = [tidy(item.value) for item in items if isinstance(item.value, str) and item.value]
        if problems:
            raise InputError(f"The descriptions cannot be read:{bullets(problems, 10)}")
        return cls({name: each for name, each in sentences.items() if each})

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.sentences, sort_keys=True).encode()).hexdigest()[:16]

    def to_json(self) -> bytes:
        return json.dumps(self.sentences, indent=1, ensure_ascii=False).encode()

    def of(self, classes: Classes) -> dict[str, list[str]]:
        """Return those of some classes, by the names that the model reads. The file may use the data's labels."""
        found = {}
        for name, own in zip(classes.names, classes.own, strict=True):
            if sentences := self.sentences.get(plain(own)) or self.sentences.get(plain(name)):
                found[plain(name)] = sentences
        if not found:
            raise InputError(
                f"descriptions: the file describes {some([*self.sentences]) or 'nothing'}, and the classes are "
                f"{some(classes.names)}. Give sentences under those names."
            )
        return found

    def warnings(self, classes: Classes, besides: Collection[str] = ()) -> Iterator[str]:
        """Name the classes that have no sentences here, and are not among those described `besides`."""
        found = {*self.of(classes), *besides}
        if lacking := [name for name in classes.names if plain(name) not in found]:
            known = {*map(plain, classes.names), *map(plain, classes.own)}
            unused = [name for name in self.sentences if name not in known]
            hint = f" The file has {some(unused)}, which no class is called." if unused else ""
            yield f"The file of descriptions has none for {some(lacking)}.{hint}"


def _parsed(path: Path, problems: list[str]) -> Node:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Give a YAML or JSON file's path.") from error
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES:,} bytes. Keep fewer sentences for each class.")
    if path.suffix.lower() != ".json":
        return parse_yaml(content, str(path), problems, _MAX_SENTENCES)

    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(dict(pairs)) < len(pairs):
            names = [name for name, _ in pairs]
            twice = next(name for name in names if names.count(name) > 1)
            problems.append(f"{path}: {twice}: this class is listed twice. Join the two lists.")
        return dict(pairs)

    try:
        return to_node(json.loads(content, object_pairs_hook=without_repeats))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({cause_of(error)}). Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {cause_of(error)}. It must be {_EXAMPLE}.") from None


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
    stored_names: Mapping[str, str] = field(default_factory=dict)
    """By its source, the name that a folder has for a data set, which may have moved."""
    repeated: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """If it repeats another search, the fingerprints that each data set had there."""

    @property
    def registry(self) -> Registry:
        return self.space.registry

    @property
    def backbones(self) -> list[str]:
        choice = self.space.searched.get("backbone")
        return [*map(str, choice.values)] if isinstance(choice, Choice) else [self.settings.backbone]

    @property
    def sources(self) -> dict[str, str]:
        """By the name that each data set's results are stored under."""
        sources = self.settings.sources
        return {
            self.stored_names.get(each, name): each for each, name in zip(sources, dataset_names(sources), strict=True)
        }

    @cached_property
    def rows(self) -> list[TableRow]:
        """Without the plugins, use the manifest's."""
        return [*rows_of(self.settings.rows or {}, self.space, self.sources)]

    @property
    def spaces(self) -> list[Space]:
        """Those that its runs come from."""
        return [space for row in self.rows for space in row.spaces(self.registry)] or [self.space]

    @property
    def all_draws(self) -> list[Draw]:
        settings = self.settings
        searched_on = search_draws(settings) if any(row.is_search for row in self.rows) else []
        return [*dict.fromkeys([*settings.draws, *settings.fresh_draws, *searched_on])]

    @property
    def portfolio(self) -> list[Params]:
        return [*map(self.space.around, self.settings.portfolio or [])]

    @property
    def varied(self) -> list[str]:
        """The parameters by which its trials are told apart at a glance."""
        has_methods = any("method" in given for given in self.settings.portfolio or [])
        return [*dict.fromkeys([*(["method"] if has_methods else []), *self.space.searched])]

    def variant_of(self, params: Params) -> Variant:
        """Hidden states take long to encode. A search whose first trial needs none leaves them until one does."""
        opening = [*(self.settings.portfolio or []), *(self.settings.enqueue or [])]
        begins_frozen = any(not tunes_images(self.space.fixed | first) for first in opening[:1])
        return Variant.of(params, is_late=begins_frozen and tunes_images(params))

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
        shaping["views"] = self.settings.views or USUAL_VIEWS  # a run with its preset's has them among its parameters
        shaping["plugins"] = self.registry.digests() or None
        shaping["descriptions"] = self.descriptions and self.descriptions.digest
        return shaping

    def default_folder(self) -> Path:
        """Return a folder that is the same for the same search, however many trials are asked for."""
        # Without the defaults, so that a release that adds a setting still finds the folder.
        usual = DEFAULTS | {"views": USUAL_VIEWS}
        changed = {key: value for key, value in self.shaping_settings().items() if value != usual.get(key)}
        chosen = apart_from(self.registry.parameters, changed) | self.space.as_document()
        if self.settings.rows:  # a table grows in its folder
            chosen = {key: value for key, value in changed.items() if key not in _OF_A_TABLES_CELLS}
        if "plugins" in chosen:  # by name alone, so that a mended file meets its folder
            chosen["plugins"] = owners(chosen["plugins"])
        digest = hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:6]
        return RUNS / f"{self.folder_prefix}{_in_a_name(Path(self.settings.backbone).name)}-{digest}"

    @property
    def folder_prefix(self) -> str:
        data = "+".join(Path(data).stem for data in self.settings.sources)
        return f"{_in_a_name(self.name)}-" + ("" if self.settings.rows else f"{_in_a_name(data)}-")


def _in_a_name(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text)[:40]
