"""The reparameterisation encoders of PRE (Pham et al.), and their parameters."""

import importlib
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pretune.kinds import Flag, Integer, OneOf, Real, Value
from pretune.prompts.parameter import Condition, Parameter, Params, when


@dataclass(frozen=True)
class Encoder:
    build: Callable[[int, Params], Any]
    """Takes the width and the parameters, and returns a network from [tokens, width] to the same shape."""
    defaults: dict[str, Value]
    """For `layers` and `dropout`, if it has them."""


def _module(name: str) -> Callable[[int, Params], Any]:
    return lambda width, params: importlib.import_module(f"{__name__}.{name}").build(width, params)


ENCODERS = {
    "bilstm": Encoder(_module("bilstm"), {"layers": 1, "dropout": 0.05}),
    "transformer": Encoder(_module("transformer"), {"layers": 2, "dropout": 0.05}),
    "mlp": Encoder(_module("mlp"), {"layers": 1, "dropout": 0.0}),
}
"""Plugins add to this."""

_ENCODED = Condition("an encoder other than none", ("encoder",), lambda params: params.get("encoder") in ENCODERS)


def _has(name: str, params: Params) -> bool:
    return _ENCODED.holds(params) and name in ENCODERS[params["encoder"]].defaults


def _own_default(name: str, kind: Integer | Real, help: str, needs: Condition) -> Parameter:
    listed = ", ".join(
        f"{encoder.defaults[name]} for {key}" for key, encoder in ENCODERS.items() if name in encoder.defaults
    )
    return Parameter(
        name, kind, f"{help} By default {listed}.", lambda params: ENCODERS[params["encoder"]].defaults[name], needs
    )


PARAMETERS = [
    Parameter(
        "encoder",
        OneOf(ChainMap[str, Any](ENCODERS, {"none": None})),
        "The network that the context passes through.",
        "none",
    ),
    Parameter("shared", Flag(), "One network for the whole context, rather than one a token.", True, _ENCODED),
    Parameter("residual", Flag(), "Add the context to the encoder's output.", True, _ENCODED),
    Parameter("bottleneck", Integer(1, 4096), "The MLP's hidden width.", 64, when("encoder", "mlp")),
    _own_default(
        "layers",
        Integer(1, 12),
        "The encoder's depth.",
        Condition("an encoder with layers", ("encoder",), lambda params: _has("layers", params)),
    ),
    _own_default(
        "dropout",
        Real(0, below=1),
        "Dropout inside the encoder.",
        Condition(
            "an encoder, and for bilstm more than one layer",
            ("encoder", "layers"),
            lambda params: _has("dropout", params) and (params["encoder"] != "bilstm" or params["layers"] > 1),
        ),
    ),
    Parameter(
        "positions",
        Flag(),
        "Add sinusoidal positions to the Transformer's input.",
        True,
        Condition(
            "encoder: transformer with shared: true",
            ("encoder", "shared"),
            lambda params: params.get("encoder") == "transformer" and params["shared"],
        ),
    ),
]
