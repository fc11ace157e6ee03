"""What a prompt knows of the code of a part of the user's, so that it is never run with other code."""

import sys
from dataclasses import dataclass
from typing import Self

from pretune.errors import some
from pretune.parts.core.class_code import ITSELF
from pretune.parts.core.digests import Digests, differing
from pretune.parts.core.plugins import Plugin

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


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
