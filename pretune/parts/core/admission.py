"""How parts join: what a user's must be, and the one list of parameters that all their declarations come to."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

from pretune.errors import InputError, suggest
from pretune.kinds import OneOf, spell
from pretune.parts.core.parameter import ALWAYS, METHOD_KEYS, PROMPTED, WITH_SHOTS, Condition, Parameter, Params
from pretune.parts.core.part import Part, Parts
from pretune.parts.presets import PRESETS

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


def admitted(part: type[Part], known: Sequence[type[Part]]) -> type[Part]:
    """Return it with a parameter that switches it on, so that it runs only where a search asks for it."""
    if not (isinstance(part, type) and issubclass(part, Part) and hasattr(part, "name")):
        raise InputError(f"{part!r} is not a part. Give a subclass of pretune.Part that has a name.")
    if part.fuse is not Part.fuse and part.family != "fusion":
        raise InputError(f"the part '{part.name}' has a fuse, and only one can act. Give it the family 'fusion'.")
    if not part.replacements.__module__.startswith("pretune."):
        raise InputError(f"the part '{part.name}' has replacements, which only pretune's own may. Remove them.")
    relatives = [each for each in known if part.family and each.family == part.family]
    _check_names(part, relatives, known)

    earlier = {*METHOD_KEYS, *(name for each in known for name in each.parameters)}
    parameters = {}
    for name, parameter in (_switch(part, relatives) | part.parameters).items():
        if unknown := [each for each in parameter.when.reads if each not in earlier]:
            raise InputError(f"'{name}' applies according to '{unknown[0]}'. Declare that parameter before it.")
        parameters[name] = _shared(name, parameter, relatives, known) if name in earlier else parameter
        earlier.add(name)

    switched: type[Part] = type(part.__name__, (part,), {})
    switched.parameters, switched.requires = parameters, _requirement(part)
    return switched


def name_taken(name: str, by: str) -> InputError:
    return InputError(f"the name '{name}' is taken by {by}. Use another, such as one that begins with my_.")


def _check_names(part: type[Part], relatives: list[type[Part]], known: Sequence[type[Part]]) -> None:
    for name in (part.name, part.key(), *part.parameters):
        if not re.fullmatch(r"[a-z][a-z0-9_]*", str(name)):
            raise InputError(f"the name '{name}' is not lower-case letters, digits and _. Use another.")
    if part.name in (NONE, *(each.name for each in relatives)):
        raise name_taken(part.name, "another part, or by this one if it is given twice")
    if part.family == "method" and part.name in PRESETS:
        raise name_taken(part.name, "one of pretune's methods")
    if not relatives and part.key() in (each.key() for each in known):
        raise name_taken(part.key(), "another part, or by this one if it is given twice")
    for name in part.parameters:
        if isinstance(getattr(part, name, None), Parameter) and name in dir(Part({})):
            raise name_taken(name, "a hook or an attribute of Part")


def _requirement(part: type[Part]) -> Condition:
    """Its hooks show where it can be on."""
    alone = Parts([part({})])
    if alone.having(Part.vectors, Part.fuse):
        return PROMPTED
    return WITH_SHOTS if alone.having(Part.scores) and not alone.having(Part.build) else part.requires


def _switch(part: type[Part], relatives: list[type[Part]]) -> dict[str, Parameter]:
    """A method needs none, since `method` is always there."""
    if part.family == "method":
        return {}
    usual = relatives[0].parameters[part.key()] if relatives else Parameter(NONE if part.family else False)
    switch = part.parameters.get(part.key()) or usual
    if switch.default != (NONE if part.family else False):
        raise InputError(
            f"the part '{part.name}' must be off unless a search asks for it. Change its default or family."
        )
    return {part.key(): switch}


def preset_of(part: type[Part], parameters: Mapping[str, Parameter]) -> Params:
    """Return the values of a user's method, as a search file would have read them."""
    given = getattr(part, "preset", {})
    if not isinstance(given, dict) or "method" in given:
        raise InputError(f"the preset of '{part.name}' must be a dict such as {{'based_on': 'coop', 'epochs': 20}}.")
    preset = {}
    for name, value in given.items():
        try:
            if name not in parameters:
                raise InputError(f"this is no parameter. {suggest(str(name), parameters)}")
            preset[name] = parameters[name].kind.parse(spell(value))
        except InputError as error:
            raise InputError(f"the preset of '{part.name}': {name}: {error}") from None
    return preset


def _shared(name: str, parameter: Parameter, relatives: list[type[Part]], known: Sequence[type[Part]]) -> Parameter:
    """A part may inherit another's parameter, or give one of its family's a default of its own."""
    if any(each.parameters.get(name) is parameter for each in known):
        return parameter
    kind = next((each.parameters[name].kind for each in relatives if name in each.parameters), None)
    if kind is None:
        raise name_taken(name, "another part's parameter")
    try:
        shared = copy(parameter)
        shared.default, shared.kind = kind.parse(spell(parameter.default)), kind
    except InputError as error:
        raise InputError(f"the default of '{name}', which its family shares: {error}") from None
    return shared
