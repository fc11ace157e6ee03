"""This is DePT's second classifier (Zhang et al., 2024).

A trained class's logit is (1 - *a*) z plus *a* times the logit of a linear layer. That layer is trained together with
the prompt, on both image and text features. The paper uses raw features. The cache holds unit features, so pretune
multiplies them by 10, which is about the length of CLIP's raw ones.
"""

from dataclasses import replace

from pretune.features.needs import Needs
from pretune.parts.core.arguments import CrossEntropy, LabelledBatch, Output, Towers
from pretune.parts.core.lazy import Module, Tensor, functional, nn, torch
from pretune.parts.core.parameter import TRAINED
from pretune.parts.heads import SHARES, Head, strength_parameter

_LOSS_SHARE, _RATE_FACTOR = 0.7, 6.5
# The published rate suits raw features. Ours are unit ones, and CLIP's raw ones are about so long.
_RAW_LENGTH = 10


class Dept(Head):
    """One linear layer classifies both the images and their classes' learned text, and is trained with the prompt."""

    name = "dept"
    replaces = True

    head_strength = strength_parameter(SHARES)

    def check(self, towers: Towers) -> list[str]:
        if TRAINED.holds(self.params):
            return super().check(towers)
        return [f"head: dept is trained, and method: {self.params['method']} has no epochs. Use another of either."]

    def needs(self) -> Needs:
        return replace(super().needs(), views=0)

    def build(self, towers: Towers, classes: list[str]) -> Module:
        width = sum(self.read(towers.feature_width, towers.further_widths))
        sides = {
            side: nn.ParameterDict({"scale": torch.ones(width), "shift": torch.zeros(width)})
            for side in ("image", "text")
        }
        return nn.ModuleDict({**sides, "linear": nn.Linear(width, len(classes))})

    def rate_factor(self, weight_name: str) -> float:
        return _RATE_FACTOR

    def cross_entropy(self, inputs: CrossEntropy, batch: LabelledBatch) -> CrossEntropy:
        return replace(inputs, weight=inputs.weight * (1 - _LOSS_SHARE))

    def loss(self, output: Output, batch: LabelledBatch) -> Tensor:
        labels = batch.labels
        if output.text.dim() == 2:
            text = output.text.index_select(0, labels)
        else:
            text = output.text.take_along_dim(labels[:, None, None], dim=1)[:, 0]
        image = self.joined(output.image, batch.further)
        text = self.joined(text, batch.further)  # for the encoders that have no text, the image stands in
        logits = torch.cat([self._classified("image", image), self._classified("text", text)])
        return _LOSS_SHARE * functional.cross_entropy(logits, labels.repeat(2))

    def head_logits(self, image: Tensor, scale: float) -> Tensor:
        return self._classified("image", image)

    def _classified(self, side: str, features: Tensor) -> Tensor:
        own = self.weights[side]
        logits: Tensor = self.weights.linear(_RAW_LENGTH * features * own["scale"] + own["shift"])
        return logits
