"""With `skip_classes: true`, a step encodes only some of the classes, as in Skip Tuning (Wu et al., 2025).

They are the half of the classes that lie nearest to the step's images, 50 at most, and a few farther ones. The images'
true classes are always among them. Validation uses all the classes.
"""

import math

from pretune.features.needs import Needs
from pretune.parts.core.arguments import Replacements, Towers
from pretune.parts.core.lazy import Tensor, torch
from pretune.parts.core.parameter import PROMPTED_OR_TUNED, Parameter
from pretune.parts.core.part import Part
from pretune.parts.zero_shot import template_parameter

_MOST_CERTAIN, _FARTHEST, _DECAY = 50, 5, 0.3


class ClassSkipping(Part):
    """A step trains on the classes nearest to its images, and on a few farther ones."""

    name = "skip_classes"
    order = 82
    requires = PROMPTED_OR_TUNED

    skip_classes = Parameter(False, "Encode only the classes nearest to a step's images.")
    template = template_parameter()

    def needs(self) -> Needs:
        return Needs(templates=(self.template,))

    def build(self, towers: Towers, classes: list[str]) -> None:
        """As published, the ranks to keep are drawn once for the whole run."""
        certain = min(math.ceil(len(classes) / 2), _MOST_CERTAIN)
        chances = (-torch.linspace(0, _FARTHEST, len(classes) - certain) / _DECAY).exp()
        least = math.exp(-_FARTHEST / _DECAY)
        is_drawn = torch.rand(len(chances)) < (chances - least) / (1 - least)
        self._ranks = torch.cat([torch.arange(certain), certain + is_drawn.nonzero()[:, 0]])

    def replacements(self) -> Replacements:
        return Replacements(step_classes=self.step_classes)

    def step_classes(self, image: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        nearness = (image.detach() @ self.frozen_text.T).amax(dim=0).index_fill(0, labels, math.inf)
        ranked = nearness.argsort(descending=True, stable=True)
        return torch.unique(torch.cat([ranked[self._ranks], labels])), self.frozen_text
