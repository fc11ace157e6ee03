"""The reparameterisation encoders of PRE (Pham et al.), and their parameters."""

from dataclasses import dataclass

from pretune.options import Flag, Integer, OneOf, Real, Value
from pretune.prompts.parameter import Condition, Parameter, when


@dataclass(frozen=True)
class Encoder:
    module: str
    """Holds `build(width, params)`, which returns a network from [tokens, width] to the same shape."""
    defaults: dict[str, Value]


ENCODERS = {
    "bilstm": Encoder(f"{__name__}.bilstm", {"layers": 1, "dropout": 0.05}),
    "transformer": Encoder(f"{__name__}.transformer", {"layers": 2, "dropout": 0.05}),
    "mlp": Encoder(f"{__name__}.mlp", {"layers": 1, "dropout": 0.0}),
}

_ENCODED = Condition("an encoder other than none", ("encoder",), lambda params: params.get("encoder") in ENCODERS)


def _own_default(name: str, kind: Integer | Real, help: str, needs: Condition) -> Parameter:
    listed = ", ".join(f"{encoder.defaults[name]} for {key}" for key, encoder in ENCODERS.items())
    return Parameter(
        name, kind, f"{help} By default {listed}.", lambda params: ENCODERS[params["encoder"]].defaults[name], needs
    )


PARAMETERS = [
    Parameter("encoder", OneOf(("none", *ENCODERS)), "The network that the context passes through.", "none"),
    Parameter("shared", Flag(), "One network for the whole context, rather than one a token.", True, _ENCODED),
    Parameter("residual", Flag(), "Add the context to the encoder's output.", True, _ENCODED),
    Parameter("bottleneck", Integer(1, 4096), "The MLP's hidden width.", 64, when("encoder", "mlp")),
    _own_default("layers", Integer(1, 12), "The encoder's depth.", _ENCODED),
    _own_default(
        "dropout",
        Real(0, below=1),
        "Dropout inside the encoder.",
        Condition(
            "an encoder, and for bilstm more than one layer",
            ("encoder", "layers"),
            lambda params: _ENCODED.holds(params) and (params["encoder"] != "bilstm" or params["layers"] > 1),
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
