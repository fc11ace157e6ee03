"""The digest of a passed class without all that it uses. A search from before 0.2 knows the class by this alone."""

from functools import partial
from types import CodeType, FunctionType

from pretune.parts.core.digests import digest
from pretune.parts.core.parameter import Parameter
from pretune.parts.core.part import Part

_PLAIN = str | bytes | int | float


def outline_digest(part: type[Part]) -> str:
    """Digest a class's compiled code and its defaults, since one from a notebook has no source to read."""
    bases = [base for base in part.__mro__[1:-1] if not base.__module__.startswith("pretune.")]
    return digest(repr(_essence([part, *bases])).encode())


def _essence(thing: object) -> object:
    """Return what has the same `repr` in every process."""
    match thing:
        case type():
            return _essence({name: each for name, each in vars(thing).items() if callable(each) or name[:2] != "__"})
        case staticmethod() | classmethod():
            return _essence(thing.__func__)
        case FunctionType():
            # Only plain values, since anything else that it closes over may lead back here.
            closed = [cell.cell_contents for cell in thing.__closure__ or () if isinstance(cell.cell_contents, _PLAIN)]
            return _essence([thing.__code__, thing.__defaults__, closed])
        case partial():
            return _essence([thing.func, thing.args, thing.keywords])
        case CodeType():
            return _essence([thing.co_code, thing.co_names, thing.co_consts])
        case Parameter():
            return _essence(thing.default)
        case dict():
            return _essence(frozenset(thing)), [_essence(thing[name]) for name in sorted(thing, key=repr)]
        case list() | tuple():
            return [*map(_essence, thing)]
        case frozenset():
            return sorted(map(repr, thing))
    return thing if isinstance(thing, _PLAIN) else None
