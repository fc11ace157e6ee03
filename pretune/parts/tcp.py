"""With `tcp: true`, each class gets prompts of its own, as in TCP (Yao, Zhang and Xu, 2024).

A network turns each class's frozen unit text feature into one vector for each of the context's places. It is a linear
layer to a quarter of the width, a QuickGELU, and another linear layer. The vectors overwrite the context before the
text layer `tcp_layer`, and nowhere else. Below that layer the classes still share the context's computation. An unseen
name gets its vectors from its own feature.

A random context has the standard deviation that [the context](#the-context) describes.
"""

from typing import TYPE_CHECKING

from pretune.features.needs import Needs
from pretune.kinds import Integer
from pretune.parts.core.arguments import Replacements, Towers
from pretune.parts.core.lazy import Module, Tensor, functional, nn
from pretune.parts.core.parameter import PROMPTED, Parameter
from pretune.parts.core.part import Part
from pretune.parts.zero_shot import template_parameter

if TYPE_CHECKING:
    from pretune.backbone.text_tower import OwnVectors


class Tcp(Part):
    """One network turns any class's frozen feature into vectors, which overwrite the context before one layer."""

    name = "tcp"
    order = 45
    requires = PROMPTED

    tcp = Parameter(False, "Give each class prompts of its own, made from its frozen text feature.")
    tcp_layer = Parameter(
        9, "The text layer that each class's own prompts enter, counted from 1.", kind=Integer(2, 128)
    )
    template = template_parameter()

    def check(self, towers: Towers) -> list[str]:
        layers = towers.text.layers
        if self.tcp_layer <= layers:
            return []
        return [f"tcp_layer: {self.tcp_layer} is beyond the text tower's {layers} layers. Use {layers} or less."]

    def needs(self) -> Needs:
        return Needs(template=self.template)

    def build(self, towers: Towers, classes: list[str]) -> Module:
        from pretune.parts._layers import QuickGelu

        hidden, shape = towers.feature_width // 4, (self.params["context_length"], towers.text_width)
        return nn.Sequential(
            nn.Linear(towers.feature_width, hidden),
            QuickGelu(),
            nn.Linear(hidden, shape[0] * shape[1]),
            nn.Unflatten(1, shape),
        )

    def replacements(self) -> Replacements:
        return Replacements(class_vectors=self.class_vectors)

    def class_vectors(self, frozen_text: dict[str, Tensor]) -> "OwnVectors":
        from pretune.backbone.text_tower import OwnVectors

        units = functional.normalize(frozen_text[self.template], dim=-1)
        return OwnVectors(self.tcp_layer - 1, self.weights(units))
