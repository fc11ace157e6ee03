"""An encoder is a network that the context passes through, as in PRE (Pham et al.).

For learned vectors V and an encoder f, the context is V + f(V), or f(V) with `residual: false`. An untrained encoder
already changes the context, so PRE does not start exactly at its phrase. A plugin can add an f of your own.

With `shared: false`, each token passes alone through a network of its own. Recurrent, query and key weights then have
no effect. Memory grows with the length of the context: 16 Transformers have 176 million parameters at width 768.
pretune trains these separate networks. PRE's released code leaves them out of the optimiser, so the paper's ablation is
of frozen random networks.

#### `encoder: bilstm`

PRE's own encoder is an LSTM of half the context's width in each direction.

At width d it has the released code's 6d² + 8d parameters, and not the paper's 3d². That is 1,576,960 at width 512.
`dropout` acts between layers, so it does not apply when there is only one.

#### `encoder: mlp`

The MLP of PRE's ablations is a linear layer to the width `bottleneck`, a ReLU, and a linear layer back.

By default it has 66,112 parameters at width 512. With several `layers`, each block has weights of its own, where the
released code's "MLP2" applies one block twice.

#### `encoder: transformer`

The Transformer of PRE's ablations has post-norm layers with two heads and a feed-forward width of 2048.

With the default of two layers, it has 6,304,768 parameters at width 512. Unlike in PRE's released code, the sinusoidal
`positions` are optional, and stay out of the residual connection.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pretune.errors import InputError
from pretune.kinds import Integer, Real, Value
from pretune.parts.core.admission import name_taken
from pretune.parts.core.arguments import Replacements, Towers, Vectors
from pretune.parts.core.lazy import Module, Tensor, nn, torch
from pretune.parts.core.parameter import ALWAYS, PROMPTED, Condition, Parameter
from pretune.parts.core.part import Part
from pretune.parts.core.plugins import REGISTERED

# By then, what has passed through a layer takes as much room as a gradient and a momentum would.
_MOST_LONE_STEPS = 700

# An LSTM drops out between layers.
_STACKED = Condition("layers above 1", ("layers",), lambda params: params["layers"] > 1)


def layers_parameter(default: int) -> Parameter:
    return Parameter(default, "The number of layers in the encoder.", kind=Integer(1, 12))


def dropout_parameter(default: float, when: Condition = ALWAYS) -> Parameter:
    return Parameter(default, "Dropout inside the encoder.", when=when, kind=Real(0, below=1))


class Encoder(Part):
    """Passes the context through a network. A subclass says which."""

    family = "encoder"
    order = 20
    requires = PROMPTED

    encoder = Parameter("none", "The network that the context passes through.")
    shared = Parameter(True, "Use one network for the whole context, rather than one for each token.")
    residual = Parameter(True, "Add the context to the encoder's output.")

    def network(self, width: int) -> Module:
        """Return a network from [tokens, width] to the same shape."""
        raise NotImplementedError

    def encode(self, network: Module, tokens: Tensor) -> Any:
        return network(tokens)

    def for_lone_tokens(self, steps: int) -> Module | None:
        """Return all the tokens' networks as one of `_lone_tokens`, if there is such a form."""
        return None

    def build(self, towers: Towers, classes: list[str]) -> Module:
        count = 1 if self.shared else self.params["context_length"]
        return nn.ModuleList(self.network(towers.text_width) for _ in range(count))

    def replacements(self) -> Replacements:
        return Replacements(lighter_weights=self._lighter)

    def _lighter(self, steps: int) -> Module:
        lone = None if self.shared or steps > _MOST_LONE_STEPS else self.for_lone_tokens(steps)
        return self.weights if lone is None else lone

    def vectors(self, vectors: Vectors) -> Vectors:
        if isinstance(self.weights, nn.ModuleList):
            pieces = vectors.context.chunk(len(self.weights))
            encoded = torch.cat([*map(self.encode, self.weights, pieces)])
        else:
            encoded = self.weights(vectors.context)
        return replace(vectors, context=vectors.context + encoded if self.residual else encoded)


class BiLstm(Encoder):
    """An LSTM of half the width in each direction, with the two outputs joined."""

    name = "bilstm"

    layers = layers_parameter(1)
    dropout = dropout_parameter(0.05, when=_STACKED)

    def network(self, width: int) -> Module:
        return nn.LSTM(width, width // 2, self.layers, dropout=self.dropout or 0.0, bidirectional=True)

    def for_lone_tokens(self, steps: int) -> Module | None:
        from pretune.parts._lone_tokens import LoneLstms

        return LoneLstms(self.weights, steps) if self.layers == 1 else None

    def encode(self, network: Module, tokens: Tensor) -> Any:
        states, _ = network(tokens)
        return states


class Mlp(Encoder):
    """Unlike the reference's, stacked blocks have weights of their own."""

    name = "mlp"
    order = Encoder.order - 1  # a seed's trials depend on `bottleneck` being sampled before `layers`

    bottleneck = Parameter(64, "The MLP's hidden width.", kind=Integer(1, 4096))
    layers = layers_parameter(1)
    dropout = dropout_parameter(0.0)

    def network(self, width: int) -> Module:
        return nn.Sequential(*(self._block(width) for _ in range(self.layers)))

    def _block(self, width: int) -> Module:
        hidden = self.bottleneck
        return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Dropout(self.dropout), nn.Linear(hidden, width))


class Transformer(Encoder):
    """Post-norm layers with two heads and a feed-forward width of 2048."""

    name = "transformer"

    layers = layers_parameter(2)
    dropout = dropout_parameter(0.05)
    positions = Parameter(True, "Add sinusoidal positions to the Transformer's input.", when={"shared": True})

    def network(self, width: int) -> Module:
        return nn.Sequential(*(nn.TransformerEncoderLayer(width, 2, 2048, self.dropout) for _ in range(self.layers)))

    def for_lone_tokens(self, steps: int) -> Module:
        from pretune.parts._lone_tokens import LoneTransformers

        return LoneTransformers(self.weights, steps)

    def encode(self, network: Module, tokens: Tensor) -> Any:
        """Unlike in the reference, positions stay inside: their amplitude of 1 would swamp the context in the skip."""
        return network(tokens + _sinusoids(tokens) if self.positions else tokens)


def _sinusoids(tokens: Tensor) -> Tensor:
    length, width = tokens.shape
    rates = 10_000 ** (-torch.arange(0, width, 2, device=tokens.device) / width)
    angles = torch.arange(length, device=tokens.device)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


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
