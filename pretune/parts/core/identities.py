"""How a search and a prompt know the user's code, so that neither is ever run with other code.

A search has one map of digests. A plugin is under its file's name, and a passed class under `part:NAME`. All that
either of them uses is under `OWNER/PIECE`.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType
from typing import Self

from pretune.errors import some
from pretune.parts.core.bytecode import Digests, differing, digest, text_digest
from pretune.parts.core.class_code import ITSELF
from pretune.parts.core.parameter import Parameter
from pretune.parts.core.part import Part
from pretune.parts.core.plugins import Plugin

_PLAIN = str | bytes | int | float

PASSED = "part:"

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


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


def digests_of_plugin(plugin: Plugin, *, as_text: bool = False) -> Digests:
    """A search that has no copy of a plugin knows its file only `as_text`, with its comments."""
    own = text_digest(plugin.source) if as_text else plugin.digest
    return {plugin.name: own} | _under(plugin.name, plugin.module_digests)


def digests_of_class(part: type[Part], compiled: Digests) -> Digests:
    owner = PASSED + part.name
    return {owner: outline_digest(part)} | _under(owner, compiled)


def owners(digests: Mapping[str, str]) -> list[str]:
    """Return the keys of the plugins and of the passed classes themselves."""
    return [key for key in digests if "/" not in key]


def used_by(owner: str, digests: Mapping[str, str]) -> list[str]:
    """Name all that it uses beyond its own file or class."""
    return [piece for piece in _pieces(owner, digests) if piece != ITSELF]


def changed_pieces(owner: str, stored: Mapping[str, str], now: Mapping[str, str], *, is_whole: bool) -> list[str]:
    """Name what differs in a plugin or a class. Unless the `stored` digests are whole, they have only its own."""
    is_passed = owner.startswith(PASSED)
    pieces = differing(_pieces(owner, stored), _pieces(owner, now)) if is_whole else []
    if stored[owner] == now[owner] or (is_passed and is_whole):
        return pieces
    return [ITSELF if is_passed else owner, *pieces]


def digest_of(owner: str, digests: Mapping[str, str]) -> str:
    """Return one that changes exactly when `changed_pieces` finds any."""
    own = {} if owner.startswith(PASSED) else {"": digests[owner]}
    return digest(repr(sorted((own | _pieces(owner, digests)).items())).encode())


def in_words(owner: str) -> str:
    return f"the part '{owner.removeprefix(PASSED)}'" if owner.startswith(PASSED) else f"the plugin {owner}"


def _under(owner: str, pieces: Digests) -> Digests:
    return {f"{owner}/{piece}": digest for piece, digest in pieces.items()}


def _pieces(owner: str, digests: Mapping[str, str]) -> Digests:
    return {key.partition("/")[2]: digest for key, digest in digests.items() if key.startswith(f"{owner}/")}


@dataclass(frozen=True)
class PartCode:
    """Two plugins are compared by their files. A passed class has none, and is compared by its compiled code."""

    plugin: str | None
    """The name of the part's file, unless a program passed its class."""
    digest: str | None
    """That of this file."""
    modules: Digests
    """Those of the user's modules that this file imports."""
    compiled: Digests
    """Those of the class and of all that it uses."""
    python: str
    """The version that compiled it."""

    @classmethod
    def of(cls, plugin: Plugin | None, compiled: Digests) -> Self:
        if plugin is None:
            return cls(None, None, {}, compiled, _PYTHON)
        return cls(plugin.name, plugin.digest, plugin.module_digests, compiled, _PYTHON)

    @property
    def origin(self) -> str:
        return f"the plugin {self.plugin}" if self.plugin else "a class in parts"

    def compares_with(self, other: Self) -> bool:
        return bool(self.plugin and other.plugin) or self.python == other.python

    def change_since(self, earlier: Self) -> str | None:
        """Name what differs, if anything can be seen to."""
        if self.plugin and earlier.plugin:
            own_file = [self.plugin] if self.digest != earlier.digest else []
            return some([*own_file, *differing(self.modules, earlier.modules)]) or None
        if not self.compares_with(earlier):
            return None
        return named_pieces(differing(self.compiled, earlier.compiled)) or None


def named_pieces(pieces: list[str]) -> str:
    return some(["the class" if piece == ITSELF else piece for piece in pieces])
