"""Where a search's values come from, in rising rank, and what was typed for each as a value, a choice or a range."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pretune.config.keys import PARAMETER_PREFIX, SETTING_PREFIX, advice_for, key_of
from pretune.config.settings import RETIRED, SETTINGS
from pretune.config.space import Choice, Dimension, Range
from pretune.config.yaml_tree import Node, parse_yaml, to_node
from pretune.data.classes import tidy
from pretune.errors import InputError, suggest
from pretune.features.needs import VARIED
from pretune.kinds import (
    Configurations,
    FileList,
    Flag,
    Integer,
    Kind,
    NameList,
    NameMap,
    Real,
    SettingValue,
    Several,
    Span,
    Text,
    Value,
)
from pretune.parts.core.parameter import Parameter
from pretune.parts.core.registry import Registry
from pretune.paths import PACKAGE, user_path, with_slashes

_RANGE_KEYS = ("low", "high", "log")

# A wheel holds the shipped files inside the package, and a checkout beside it.
SHIPPED = PACKAGE / "search_spaces" if (PACKAGE / "search_spaces").is_dir() else PACKAGE.parent / "search_spaces"

SENT_AS_SHIPPED = "pretune-shipped.yaml"
"""The file in which a submitted search has the values that came from shipped files."""

MAX_BYTES = 1_000_000

_GROUPS = {key.split(".")[0] for key in SETTINGS if "." in key}
_MAPS = {"parameters": "{lr: [0.002, 0.02]}", "resources": "{cpu: 2, gpu: 0.25}", "columns": "{label: species}"}
_COMMAND_LINE = "command line"


def read_single(node: Node, kind: Kind) -> Value:
    if not isinstance(node.value, str):
        found = "null" if node.value is None else "a list" if isinstance(node.value, list) else "a map"
        raise InputError(f"got {found}, but it must be {kind}.")
    if not node.value:
        raise InputError(f"the value is missing. It must be {kind}.")
    return kind.parse(node.value)


def read_setting(node: Node, kind: Kind) -> SettingValue:
    if isinstance(kind, Several):
        values = _read_choice(node.value if isinstance(node.value, list) else [node], kind.kind).values
        return values[0] if kind.or_one and len(values) == 1 else list(values)
    if isinstance(node.value, list) and isinstance(kind, NameList):
        if not node.value:
            raise InputError("the list is empty. Give at least one class, or remove the key.")
        return sorted({_read_name(item, "each class") for item in node.value})
    if isinstance(node.value, list) and isinstance(kind, Span):
        return _read_span(node.value, kind)
    if isinstance(kind, FileList) and node.value != "":
        items = node.value if isinstance(node.value, list) else [node]
        return [str(path) for path in _read_all(items, Text("a Python file's path"))]
    if isinstance(node.value, dict) and isinstance(kind, NameMap):
        return {tidy(key): _read_name(item, f"the name of '{key}'") for key, item in node.value.items()}
    return read_single(node, kind)


def read_parameter(node: Node, kind: Kind) -> Value | Dimension:
    if isinstance(node.value, list):
        return _read_choice(node.value, kind)
    if isinstance(node.value, dict) and isinstance(kind, Integer | Real):
        return _read_range(node.value, kind)
    return read_single(node, kind)


def read_configurations(node: Node, kinds: Mapping[str, Kind]) -> list[dict[str, Value]]:
    items = node.value if isinstance(node.value, list) else [node]
    configurations = []
    for item in items:
        if not (isinstance(item.value, dict) and item.value):
            raise InputError(f"it must be {Configurations()}.")
        configurations.append({name: _read_named(name, each, kinds) for name, each in item.value.items()})
    return configurations


def _read_named(name: str, node: Node, kinds: Mapping[str, Kind]) -> Value:
    if name not in kinds:
        raise InputError(f"{name} is no parameter. {advice_for(name, kinds)}")
    try:
        return read_single(node, kinds[name])
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _read_name(node: Node, what: str) -> str:
    if not isinstance(node.value, str) or not node.value:
        raise InputError(f"{what} must be text. Quote a name that holds a comma, a colon or braces, or is null.")
    return tidy(node.value)


def _read_span(items: list[Node], kind: Span) -> list[float]:
    ends = [float(end) for end in _read_all(items, Real(-math.inf))]
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise InputError(f"got [{', '.join(f'{end:g}' for end in ends)}], but it must be {kind}.")
    return ends


def _read_choice(items: list[Node], kind: Kind) -> Choice:
    if not items:
        raise InputError("the list is empty. Give at least one value, or null to leave the key out.")
    return Choice(tuple(dict.fromkeys(_read_all(items, kind))))


def _read_all(items: list[Node], kind: Kind) -> list[Value]:
    values, faults = [], []
    for item in items:
        try:
            values.append(read_single(item, kind))
        except InputError as error:
            faults.append(str(error))
    if faults:
        raise InputError(" Also: ".join(faults[:5]))
    return values


def _read_range(nodes: dict[str, Node], kind: Integer | Real) -> Dimension:
    for key in nodes:
        if key not in _RANGE_KEYS:
            raise InputError(f"a range has no key '{key}'. {suggest(key, _RANGE_KEYS)}")
    if "low" not in nodes or "high" not in nodes:
        raise InputError("a range needs both ends, as in {low: 1, high: 4}.")
    low, high = _read_all([nodes["low"], nodes["high"]], kind)
    if isinstance(low, str) or isinstance(high, str):
        raise InputError("the ends of a range must be numbers. To try a word too, list the values.")
    log = "log" in nodes and bool(read_single(nodes["log"], Flag()))
    if low > high:
        raise InputError(f"low ({low:g}) is above high ({high:g}). Swap them.")
    if log and low <= 0:
        raise InputError("a log range must start above 0. Raise low, or remove log.")
    return Choice((low,)) if low == high else Range(low, high, log)


@dataclass(frozen=True)
class Entry:
    """One value as it was typed, and where."""

    key: str
    """A setting's key, or what `key_of` gives for a parameter."""
    node: Node
    where: str
    folder: Path | None
    """Of the file that it stands in."""
    is_shipped: bool = False
    is_stored: bool = False


Layer = list[Entry]


def shipped_files() -> dict[str, Path]:
    """Return them by name."""
    files = sorted(SHIPPED.rglob("*.yaml"))
    return {path.relative_to(SHIPPED).with_suffix("").as_posix(): path for path in files}


def find_search_file(space: str, beside: Path = Path()) -> Path:
    """Find a search file by its path, or a shipped one by its name."""
    shipped = shipped_files()
    path = user_path(space) if space.startswith("~") else beside / space
    if path.is_file():
        return path
    if found := shipped.get(space.removesuffix(".yaml")):
        return found
    raise InputError(
        f"There is no search file '{path}'. Give a file's path or a shipped file's name. {suggest(path.stem, shipped)}"
    )


def file_layers(path: Path, registry: Registry, problems: list[str], children: tuple[Path, ...] = ()) -> list[Layer]:
    """Read a file and all that it extends, the remotest first."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES:,} bytes, so it cannot be a search file.")
        root = parse_yaml(content, str(path), problems).value
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error
    if not root:
        raise InputError(f"{path} is empty. Start it with a line such as 'extends: encoders'.")
    if not isinstance(root, dict):
        raise InputError(f"{path} must be a map of settings, with lines such as 'trials: 12'.")
    parents: list[Layer] = []
    if extends := root.pop("extends", None):
        chain = (*children, path)
        try:
            parents = file_layers(_parent_of(chain, extends), registry, problems, chain)
        except InputError as error:
            problems.append(f"{path}:{extends.line}: extends: {error}")
    entries, is_shipped = _entries(root, str(path), path.parent, registry, problems), _is_shipped(path, content)
    return [*parents, [replace(entry, is_shipped=is_shipped) for entry in entries]]


def stored_layer(values: Mapping[str, Any], where: str, registry: Registry, problems: list[str]) -> Layer:
    """Return a stored definition's values, which are by their keys, as if they had been typed."""
    known = {*SETTINGS, *map(key_of, registry.parameters)}
    for key in sorted(values.keys() - known):
        problems.append(f"{where}: {key}: this is a parameter of a part that is no longer given. Give that part.")
    return [Entry(key, to_node(value), where, None, is_stored=True) for key, value in values.items() if key in known]


def override_layers(overrides: Mapping[str, object], registry: Registry, problems: list[str]) -> list[Layer]:
    """Read the values of `--set` and its kin. `method` ranks last, so that one set of flags suits every method."""
    entries: Layer = []
    for typed, value in overrides.items():
        key, node = typed.removeprefix(PARAMETER_PREFIX).removeprefix(SETTING_PREFIX), to_node(value)
        # A plain name meant the parameter before there was a setting of that name, and still does.
        parameter = None if typed.startswith(SETTING_PREFIX) else registry.parameters.get(key)
        if isinstance(value, str) and _is_yaml(value.strip(), parameter):
            try:
                node = parse_yaml(value, f"{_COMMAND_LINE}: {key}", problems)
            except InputError as error:
                problems.append(str(error))
                continue
        outer, _, inner = (PARAMETER_PREFIX + key if parameter else key).partition(".")
        root = {outer: Node({inner: node})} if outer in ("parameters", *_GROUPS) and inner else {key: node}
        entries += _entries(root, _COMMAND_LINE, None, registry, problems)
    return [
        [entry for entry in entries if entry.key != "method"],
        [entry for entry in entries if entry.key == "method"],
    ]


def _is_shipped(path: Path, content: bytes) -> bool:
    """A copy counts, such as a clone's beside an installed wheel, but not one that was edited."""
    namesakes = (file for file in shipped_files().values() if file.name == path.name)
    return path.name == SENT_AS_SHIPPED or any(file.read_bytes() == content for file in namesakes)


def _is_yaml(text: str, parameter: Parameter | None) -> bool:
    """Lists, maps, quotes and `null` are YAML. Anything else is taken as typed, a template's leading `{}` too."""
    is_text = parameter is not None and isinstance(parameter.kind, Text)
    return text == "null" or text.startswith(("[", '"', "'")) or (text.startswith("{") and not is_text)


def _parent_of(chain: tuple[Path, ...], extends: Node) -> Path:
    if not isinstance(extends.value, str) or not extends.value:
        raise InputError("it must name one file to start from.")
    parent = find_search_file(with_slashes(extends.value, chain[-1].parent), chain[-1].parent)
    if any(parent.samefile(path) for path in chain):
        raise InputError(f"a cycle, {' -> '.join(path.name for path in (*chain, parent))}. Remove one of these links.")
    return parent


def _entries(
    root: dict[str, Node], source: str, folder: Path | None, registry: Registry, problems: list[str]
) -> Iterator[Entry]:
    def where(node: Node) -> str:
        return f"{source}:{node.line}" if folder else source

    for key, node in root.items():
        inner = node.value if isinstance(node.value, dict) else None
        if key == "parameters" and (inner is not None or not node.value):
            for name, item in (inner or {}).items():
                if name in registry.parameters or name in VARIED:
                    yield Entry(key_of(name), item, where(item), folder)
                elif name in SETTINGS or name in _GROUPS:
                    problems.append(f"{where(item)}: {name}: a setting cannot be searched. Move it out of parameters.")
                else:
                    advice = advice_for(name, [*registry.parameters, *SETTINGS])
                    problems.append(f"{where(item)}: {name}: unknown parameter. {advice}")
        elif key in _GROUPS and node.value is None:
            yield from (Entry(name, node, where(node), folder) for name in SETTINGS if name.split(".")[0] == key)
        elif key in _GROUPS and inner is not None:
            if key in SETTINGS:
                yield Entry(key, Node("true"), where(node), folder)
            for name, item in ((f"{key}.{name}", item) for name, item in inner.items()):
                if name in SETTINGS or name in RETIRED:
                    yield Entry(name, item, where(item), folder)
                else:
                    members = [member for member in SETTINGS if member.startswith(f"{key}.")]
                    problems.append(f"{where(item)}: {name}: unknown key. {suggest(name, members)}")
        elif key in SETTINGS and "." in key:
            problems.append(f"{where(node)}: {key}: write this as a map, '{key.replace('.', ': {')}: ...}}'.")
        elif key in SETTINGS or key in RETIRED:
            yield Entry(key, node, where(node), folder)
        elif key in _MAPS:
            problems.append(f"{where(node)}: {key}: it must be a map, such as {_MAPS[key]}.")
        elif key in registry.parameters:
            problems.append(f"{where(node)}: {key}: this is a parameter. Indent it under 'parameters:'.")
        else:
            known = [
                *SETTINGS,
                "resources",
                "columns",
                *(["extends", "parameters"] if folder else []),
                *registry.parameters,
            ]
            problems.append(f"{where(node)}: {key}: unknown key. {advice_for(key, known)}")
