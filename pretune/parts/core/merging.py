"""From each part's declarations to the one list of parameters that a search file is read against."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pretune.kinds import OneOf, spell
from pretune.parts.core.parameter import ALWAYS, Condition, Parameter, Params
from pretune.parts.core.part import Part

NONE = "none"

_Declarations = dict[type[Part], Parameter]


def merged_parameters(parts: Sequence[type[Part]]) -> dict[str, Parameter]:
    """Return them in the order of the parts, each with the whole condition under which it applies."""
    declarations = defaultdict[str, _Declarations](dict)
    for part in parts:
        for name, parameter in part.parameters.items():
            declarations[name][part] = parameter
    waiting = {name: _merged(name, declared, parts) for name, declared in declarations.items()}
    ordered: dict[str, Parameter] = {}
    while waiting:  # one that several parts share comes after all their switches
        name = next(name for name, each in waiting.items() if not waiting.keys() & each.when.reads)
        ordered[name] = waiting.pop(name)
    return ordered


def _merged(name: str, declared: _Declarations, parts: Sequence[type[Part]]) -> Parameter:
    part, first = next(iter(declared.items()))
    if name == part.key():
        members = [each.name for each in parts if each.family == name]
        kind = OneOf(tuple(dict.fromkeys([first.default, *members]))) if members else first.kind
        return Parameter(first.default, first.help, when=_both(part.requires, first.when), kind=kind)

    when = _any_of(declared)
    if all(each.default == first.default for each in declared.values()):
        return Parameter(first.default, first.help, when=when, kind=first.kind, fill=first.fill)

    def default(params: Params) -> Any:
        return next(each.default_given(params) for part, each in declared.items() if part.is_on(params))

    listed = ", ".join(f"{spell(each.default)} for {part.name}" for part, each in declared.items())
    return Parameter(default, f"{first.help} By default {listed}.", when=when, kind=first.kind)


def _any_of(declared: _Declarations) -> Condition:
    """A parameter applies if some part that declares it is on, and that declaration's own condition holds."""
    alike = defaultdict[tuple[str, Condition], list[type[Part]]](list)
    for part, parameter in declared.items():
        alike[part.key(), parameter.when].append(part)
    conditions = [_both(_on(parts), when) for (_, when), parts in alike.items()]
    requirements = {part.requires for part in declared}
    if len(requirements) == 1 and requirements <= set(conditions):  # one of them is on wherever any can be
        return requirements.pop()
    text = "; or ".join(dict.fromkeys(each.text for each in conditions))
    reads = tuple(name for each in conditions for name in each.reads)
    return Condition(text, reads, lambda params: any(each.holds(params) for each in conditions))


def _on(parts: list[type[Part]]) -> Condition:
    first, key = parts[0], parts[0].key()
    if first.family:
        text = f"{key}: {' or '.join(part.name for part in parts)}"
    elif key in first.parameters:
        text = f"{key} to be on"
    else:
        return first.requires
    return Condition(text, (key,), lambda params: any(part.is_on(params) for part in parts))


def _both(one: Condition, other: Condition) -> Condition:
    if other == ALWAYS:
        return one
    text = f"{one.text}, and {other.text}"
    return Condition(text, one.reads + other.reads, lambda params: one.holds(params) and other.holds(params))
