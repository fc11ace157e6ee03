"""An encoder of the user's, made from a function that builds its network."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pretune.errors import InputError
from pretune.kinds import Value
from pretune.parts.core.admission import name_taken
from pretune.parts.core.arguments import Towers
from pretune.parts.core.lazy import Module, torch
from pretune.parts.core.namespace import REGISTERED
from pretune.parts.core.parameter import Parameter
from pretune.parts.core.part import Part
from pretune.parts.encoders import Encoder


class _Registered(Encoder):
    """`register_encoder` makes a subclass of it for each encoder."""

    build_network: Callable[..., Module]
    arguments: tuple[str, ...]

    def network(self, width: int) -> Module:
        return self.build_network(width, **{name: self.params[name] for name in self.arguments})

    def check(self, towers: Towers) -> list[str]:
        tokens = torch.randn(3, towers.text_width)
        encoded = self.network(towers.text_width).eval()(tokens)
        found = [*encoded.shape] if torch.is_tensor(encoded) else f"a {type(encoded).__name__}"
        if found == [*tokens.shape]:
            return []
        return [
            f"The encoder '{self.name}' turned {[*tokens.shape]} into {found}. It must return a tensor of that shape."
        ]


def register_encoder(
    name: str, build: Callable[..., Any], parameters: Mapping[str, Value | Sequence[str]] | None = None
) -> type[Part]:
    """Make an encoder. Call this in a file that a search file lists under `plugins`, or pass its result in `parts`.

    `build(width, **parameters)` returns a `torch.nn.Module` from [tokens, width] to the same shape. Each parameter's
    default sets its type; a list of words is a choice, whose first word is the default.
    """
    declared = {key: _declared(key, default) for key, default in (parameters or {}).items()}
    attributes = {"name": name, "build_network": staticmethod(build), "arguments": tuple(declared)}
    part: type[Part] = type("Encoder", (_Registered,), attributes)
    part.parameters = Encoder.parameters | declared  # not attributes, which could hide a hook
    REGISTERED.get([]).append(part)
    return part


def _declared(key: str, default: Value | Sequence[str]) -> Parameter:
    if key in Encoder.parameters:
        raise name_taken(key, "a parameter of every encoder")
    try:
        return Parameter(default)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
