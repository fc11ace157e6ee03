"""An encoder of the user's, made from a function that builds its network."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pretune.errors import InputError
from pretune.kinds import Value
from pretune.parts.core.arguments import Towers
from pretune.parts.core.lazy import Module, torch
from pretune.parts.core.parameter import Parameter
from pretune.parts.core.part import Part
from pretune.parts.core.plugins import REGISTERED
from pretune.parts.encoders import Encoder, dropout_parameter, layers_parameter

_SHARED = {"layers": layers_parameter(1), "dropout": dropout_parameter(0.0)}


class _Registered(Encoder):
    """`register_encoder` makes a subclass of it for each encoder."""

    build_network: Callable[..., Module]
    arguments: tuple[str, ...]

    def network(self, width: int) -> Module:
        return self.build_network(width, **{name: self.params[name] for name in self.arguments})

    def check(self, towers: Towers) -> list[str]:
        tokens = torch.randn(3, towers.text_width)
        encoded = self.network(towers.text_width).eval()(tokens)
        if encoded.shape == tokens.shape:
            return []
        return [f"The encoder '{self.name}' turned {[*tokens.shape]} into {[*encoded.shape]}. It must keep the shape."]


def register_encoder(
    name: str, build: Callable[..., Any], parameters: Mapping[str, Value | Sequence[str]] | None = None
) -> type[Part]:
    """Make an encoder. Call this in a file that a search file lists under `plugins`, or pass its result in `parts`.

    `build(width, **parameters)` returns a `torch.nn.Module` from [tokens, width] to the same shape. Each parameter's
    default sets its type; a list of words is a choice, whose first word is the default.
    """
    declared = {key: _declared(key, default) for key, default in (parameters or {}).items()}
    for key in declared.keys() & Encoder.parameters.keys():
        raise InputError(f"the name '{key}' is taken. Use another")
    attributes = {"name": name, "build_network": staticmethod(build), "arguments": tuple(declared)}
    part: type[Part] = type("Encoder", (_Registered,), attributes)
    part.parameters = Encoder.parameters | declared  # not attributes, which could hide a hook
    REGISTERED.get([]).append(part)
    return part


def _declared(key: str, default: Value | Sequence[str]) -> Parameter:
    try:
        if key not in _SHARED:
            return Parameter(default)
        kind = _SHARED[key].kind
        return Parameter(kind.parse(str(default)), kind=kind)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
