"""An encoder is a network that the context passes through, as in PRE (Pham et al.).

For learned vectors V and an encoder f, the context is V + f(V), or f(V) with `residual: false`. An untrained encoder
already changes the context, so PRE does not start exactly at its phrase. A plugin can add an f of your own.

With `shared: false`, each token passes alone through a network of its own. Recurrent, query and key weights then have
no effect. Memory grows with the length of the context: 16 Transformers have 176 million parameters at width 768.
pretune trains these separate networks. PRE's released code leaves them out of the optimiser, so the paper's ablation is
of frozen random networks.
"""

from dataclasses import replace
from typing import Any

from pretune.kinds import Integer, Real
from pretune.parts.core.arguments import Replacements, Towers, Vectors
from pretune.parts.core.lazy import Module, Tensor, nn, torch
from pretune.parts.core.parameter import ALWAYS, PROMPTED, Condition, Parameter
from pretune.parts.core.part import Part

# By then, what has passed through a layer takes as much room as a gradient and a momentum would.
_MOST_LONE_STEPS = 700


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
