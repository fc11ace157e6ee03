"""A user's file of sentences about each class: a map from a name to a list, in YAML or JSON."""

import hashlib
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pretune.config.yaml_tree import Node, parse_yaml, to_node
from pretune.data.classes import Classes, plain, tidy
from pretune.errors import InputError, bullets, cause_of, some

DESCRIPTIONS_FILE = "descriptions.json"
"""The name of a copy that travels with a job or an export."""

MAX_BYTES = 50_000_000
_MAX_SENTENCES = 1_000_000
_EXAMPLE = 'a map from each class\'s name to its sentences, such as {"cat": ["A small furry pet."]}'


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
