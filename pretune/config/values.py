"""What was typed for one key, read as a fixed value, a choice or a range."""

import math
from collections.abc import Mapping

from pretune.config.keys import advice_for
from pretune.config.space import Choice, Dimension, Range
from pretune.config.yaml_tree import Node
from pretune.data.classes import tidy
from pretune.errors import InputError, suggest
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

_RANGE_KEYS = ("low", "high", "log")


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
        raise InputError("the list is empty. Give at least one value, or remove the key.")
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
