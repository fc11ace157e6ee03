"""Deep prompts enter the towers' later layers too, as in IVLP (Rasheed et al., 2023) and MaPLe (Khattak et al., 2023).

With `depth: J`, the context's places in the sentence are overwritten with fresh learned vectors before each of layers 2
to J, wherever those places lie. A `depth` beyond the layers of a prompted tower is refused before any trial. On SigLIP,
MaPLe's two tokens spell only the first `a` of the phrase.
"""

from dataclasses import replace

from pretune.features.needs import Needs
from pretune.kinds import Integer
from pretune.parts.context import random_vectors
from pretune.parts.core.arguments import Towers, Vectors
from pretune.parts.core.lazy import Tensor, nn
from pretune.parts.core.parameter import PROMPTED, Parameter, Params
from pretune.parts.core.part import Part
from pretune.parts.presets import PRESETS

DEPTH = Parameter(
    1, "The number of layers that get prompts of their own, from the first layer on.", kind=Integer(1, 128)
)


class Deep(Part):
    """Vectors that overwrite the context's places before each further layer."""

    name = "deep"
    order = 40
    requires = PROMPTED

    depth = DEPTH

    def check(self, towers: Towers) -> list[str]:
        return too_deep(self.params, "text", towers.text.layers)

    def needs(self) -> Needs:
        return Needs(enters_towers=self.depth > 1)

    def build(self, towers: Towers, classes: list[str]) -> Tensor | None:
        if self.depth == 1:
            return None
        return nn.Parameter(random_vectors(towers, self.depth - 1, self.params["context_length"]))

    def vectors(self, vectors: Vectors) -> Vectors:
        return replace(vectors, deep=self.weights)


def too_deep(params: Params, tower: str, layers: int) -> list[str]:
    depth, method = params["depth"], params["method"]
    if depth <= layers:
        return []
    is_published = PRESETS.get(method, {}).get("depth") == depth
    remedy = f"That is {method}'s own, which its baseline uses unless depth is fixed at" if is_published else "Use"
    return [f"depth: {depth} is beyond the {tower} tower's {layers} layers. {remedy} {layers} or less."]
