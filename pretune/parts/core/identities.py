"""How a search knows the user's code: by one map of digests.

A plugin is under its file's name, and a passed class under `part:NAME`. All that either of them uses is under
`OWNER/PIECE`.
"""

from collections.abc import Mapping

from pretune.parts.core.class_code import ITSELF
from pretune.parts.core.digests import Digests, differing, digest
from pretune.parts.core.outline import outline_digest
from pretune.parts.core.part import Part
from pretune.parts.core.plugins import Plugin

PASSED = "part:"


def digests_of_plugin(plugin: Plugin) -> Digests:
    return {plugin.name: plugin.digest} | _under(plugin.name, plugin.module_digests)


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
    own = {} if owner.startswith(PASSED) else {owner: digests[owner]}
    return digest(repr(sorted((own | _pieces(owner, digests)).items())).encode())


def in_words(owner: str) -> str:
    return f"the part '{owner.removeprefix(PASSED)}'" if owner.startswith(PASSED) else f"the plugin {owner}"


def _under(owner: str, pieces: Digests) -> Digests:
    return {f"{owner}/{piece}": digest for piece, digest in pieces.items()}


def _pieces(owner: str, digests: Mapping[str, str]) -> Digests:
    return {key.partition("/")[2]: digest for key, digest in digests.items() if key.startswith(f"{owner}/")}
