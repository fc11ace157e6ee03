"""What a part of the user's must be, to join pretune's own."""

import re
from collections.abc import Sequence
from copy import copy

from pretune.errors import InputError
from pretune.kinds import spell
from pretune.parts.core.merging import NONE
from pretune.parts.core.parameter import PROMPTED, WITH_SHOTS, Condition, Parameter
from pretune.parts.core.part import Part, Parts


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

    switch = part.parameters.get(part.key()) or _switch(part, relatives)
    if switch.default != (NONE if part.family else False):
        raise InputError(
            f"the part '{part.name}' must be off unless a search asks for it. Change its default or family."
        )
    earlier = {"method", *(name for each in known for name in each.parameters)}
    parameters = {}
    for name, parameter in ({part.key(): switch} | part.parameters).items():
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


def _switch(part: type[Part], relatives: list[type[Part]]) -> Parameter:
    if not part.family:
        return Parameter(False)
    return relatives[0].parameters[part.family] if relatives else Parameter(NONE)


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
