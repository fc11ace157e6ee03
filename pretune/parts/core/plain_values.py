"""The values that a user's code may refer to, spelled so that they are the same on every machine."""

import os
import re
import sys
from numbers import Number
from pathlib import PurePath
from types import EllipsisType, MemberDescriptorType
from typing import Any

from pretune.parts.core.digests import digest
from pretune.parts.core.lazy import nn, torch

_DEVICE = re.compile(r"(cpu|cuda|mps)(:\d+)?")
_OF_A_NETWORK = ("_parameters", "_buffers", "_modules")


def plain_value(thing: Any) -> str | None:
    """Return its spelling, unless it is made of other things."""
    if isinstance(thing, str | PurePath):
        return repr(_without_whereabouts(str(thing)))
    if isinstance(thing, Number | bytes | range | slice | EllipsisType | None):
        return repr(thing)
    if isinstance(thing, re.Pattern):
        return repr((thing.pattern, thing.flags))
    if _is_a(thing, "torch", "dtype"):
        return str(thing)
    if _is_a(thing, "torch", "Tensor"):
        content = thing.detach().cpu().to_dense().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        return f"{thing.dtype} {[*thing.shape]} {digest(content)}"
    if _is_a(thing, "numpy", "ndarray") or _is_a(thing, "numpy", "generic"):
        content = ascii(thing.tolist()).encode() if thing.dtype.hasobject else thing.tobytes()
        return f"{thing.dtype} {[*thing.shape]} {digest(content)}"
    return None


def is_network(thing: object) -> bool:
    return _is_a(thing, "torch.nn", "Module")


def attributes_of(thing: Any) -> dict[str, Any]:
    """Return an object's own, from its dictionary or its slots. A network's lack torch's book-keeping."""
    declared = (each for kind in type(thing).__mro__ for each in vars(kind).items())
    names = [name for name, member in declared if isinstance(member, MemberDescriptorType)]
    names += vars(type(thing)).get("_fields", ())
    attributes = {name: getattr(thing, name, None) for name in names} | dict(getattr(thing, "__dict__", {}))
    idle = vars(nn.Module()).keys() - _OF_A_NETWORK if is_network(thing) else set()
    return {name: value for name, value in attributes.items() if name not in idle and not name.startswith("__")}


def _without_whereabouts(text: str) -> str:
    """Of an absolute path, keep only a file's name. The device that code runs on is no part of that code either."""
    if os.path.isabs(text):  # noqa: PTH117
        return PurePath(text).name if PurePath(text).suffix else os.sep
    return "a device" if _DEVICE.fullmatch(text) else text


def _is_a(thing: object, library: str, kind: str) -> bool:
    """Without importing the library, so that checking a search file stays quick."""
    return library in sys.modules and isinstance(thing, getattr(sys.modules[library], kind))
