"""What a part of the user's must be, to join pretune's own."""

import re
from collections.abc import Sequence

from pretune.errors import InputError
from pretune.parts.core.merging import NONE
from pretune.parts.core.parameter import Parameter
from pretune.parts.core.part import Part


def admitted(part: type[Part], known: Sequence[type[Part]]) -> type[Part]:
    """Return it with a parameter that switches it on, so that the baselines run without it."""
    if not (isinstance(part, type) and issubclass(part, Part) and hasattr(part, "name")):
        raise InputError(f"{part!r} is not a part. Give a subclass of pretune.Part that has a name.")
    relatives = [each for each in known if part.family and each.family == part.family]
    switch = part.parameters.get(part.key()) or _switch(part, relatives)
    if switch.default != NONE if part.family else switch.default:
        raise InputError(
            f"the part '{part.name}' must be off unless a search asks for it. Change its default or family."
        )
    parameters = {part.key(): switch} | part.parameters

    taken = {"method", *(name for each in known for name in (each.key(), *each.parameters))}
    shared = {name: parameter.kind for each in relatives for name, parameter in each.parameters.items()}
    check_name(part.name, is_taken=part.name in (NONE, *(each.name for each in relatives)))
    for name in parameters:  # as an attribute, it would hide a hook
        is_attribute = isinstance(getattr(part, name, None), Parameter)
        check_name(name, is_taken=is_attribute and name in dir(Part({})))
    for place, (name, parameter) in enumerate(parameters.items()):
        check_name(name, is_taken=name in taken and shared.get(name) != parameter.kind)
        earlier = taken.union([*parameters][:place])
        if unknown := [each for each in parameter.when.reads if each not in earlier]:
            raise InputError(f"'{name}' applies according to '{unknown[0]}'. Declare that parameter before it.")
    switched: type[Part] = type(part.__name__, (part,), {})
    switched.parameters = parameters
    return switched


def check_name(name: str, *, is_taken: bool) -> None:
    if is_taken or not re.fullmatch(r"[a-z][a-z0-9_]*", str(name)):
        raise InputError(f"the name '{name}' is taken, or is not lower-case letters, digits and _. Use another.")


def _switch(part: type[Part], relatives: list[type[Part]]) -> Parameter:
    if not part.family:
        return Parameter(False)
    # `method` has no such declaration. It is closed to other parts, as is any family that cannot be off.
    return relatives[0].parameters.get(part.family, Parameter("")) if relatives else Parameter(NONE)
