"""This is MMRL (Guo and Gu, 2025), which trains tokens that both towers share.

Each tuned layer maps the tokens to its own width, and inserts them. In the image tower they also give the image a
second feature. The logits of that feature take 0.3 of the loss, and have a share of 0.3 among the trained classes. Like
a head, they only divide the probability that those classes already have.

For the authors' crops, add `--set augment=mild`. On SigLIP, the tokens are dropped before the attention pooling.
"""

import copy
import math
from dataclasses import replace
from typing import TYPE_CHECKING

from pretune.kinds import Integer
from pretune.parts.context import PUBLISHED_RANDOM_STD
from pretune.parts.core.arguments import CrossEntropy, LabelledBatch, Output, Scored, Towers
from pretune.parts.core.lazy import Module, Tensor, functional, nn, torch
from pretune.parts.core.parameter import Parameter
from pretune.parts.tuning import Tuning, first_layer_parameter

if TYPE_CHECKING:
    from pretune.backbone.transformer import Changes, Transformer

_SECOND_SHARE = 0.3


class Mmrl(Tuning):
    """Each upper layer of each tower maps one set of tokens to its own width, and inserts them.

    In the image tower they also give a second feature, which has a say among the trained classes alone.
    """

    name = "mmrl"
    merges = False

    tuning_from = first_layer_parameter(6)
    mmrl_tokens = Parameter(5, "How many tokens the towers share.", kind=Integer(1, 256))
    mmrl_width = Parameter(
        512, "The width of the shared tokens, before each layer maps them to its own.", kind=Integer(1, 8192)
    )

    def weights_for(self, tower: "Transformer") -> Module:
        first = nn.Linear(self.mmrl_width, tower.width)
        return nn.ModuleList(copy.deepcopy(first) for _ in range(self.first, tower.layers))

    def build(self, towers: Towers, classes: list[str]) -> Module:
        weights = super().build(towers, classes)
        weights.shared = nn.Parameter(PUBLISHED_RANDOM_STD * torch.randn(self.mmrl_tokens, self.mmrl_width))
        if "image" in self.sides:
            width = towers.vision_width
            weights.projection = nn.Parameter(torch.randn(towers.feature_width, width) / math.sqrt(width))
        return weights

    def changes_from(self, side: str) -> "Changes":
        from pretune.backbone.transformer import Changes

        tokens = torch.stack([layer(self.weights.shared) for layer in self.weights[side]])
        return Changes(self.first, tokens=tokens, token_head=self.weights.projection if side == "image" else None)

    def cross_entropy(self, inputs: CrossEntropy, batch: LabelledBatch) -> CrossEntropy:
        return replace(inputs, weight=inputs.weight * (1 - _SECOND_SHARE)) if "image" in self.sides else inputs

    def loss(self, output: Output, batch: LabelledBatch) -> Tensor | float:
        if output.second_logits is None:
            return 0.0
        return _SECOND_SHARE * functional.cross_entropy(output.second_logits, batch.labels)

    def scores(self, scored: Scored) -> Tensor:
        if scored.second_logits is None:
            return scored.logits
        is_trained = scored.trained >= 0
        return scored.redivided(is_trained, scored.logits.lerp(scored.second_logits, _SECOND_SHARE))
