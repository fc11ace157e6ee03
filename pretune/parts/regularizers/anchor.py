"""This is KgCoOp's loss (Yao, Zhang and Xu, 2023).

It adds *w* (1 - c) to the loss, where c is the mean cosine between the learned text features and the teacher's. On DTD,
KgCoOp's authors use the teacher `a photo of a {}, a type of texture.`. Set `template` to follow them.
"""

from dataclasses import replace
from typing import Any

from pretune.features.needs import Needs
from pretune.parts.core.arguments import LabelledBatch, Output
from pretune.parts.regularizers import Regularizer, weight_parameter


class Anchor(Regularizer):
    """One less the mean cosine between the classes' features and the teacher's."""

    name = "anchor"

    regularizer_weight = weight_parameter(8.0)

    def needs(self) -> Needs:
        return replace(super().needs(), features=False)

    def loss(self, output: Output, batch: LabelledBatch) -> Any:
        cosines = (output.text * self.frozen_text).sum(dim=-1)
        return self.regularizer_weight * (1 - cosines.mean())
