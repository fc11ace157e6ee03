"""This is MMRL's regulariser (Guo and Gu, 2025).

It adds the same term as `anchor`, and a second such term for the cosine between the images' features and the teacher's.

MMRL's authors pick *w* for each data set. The default of 0.5 is theirs for Caltech-101. For EuroSAT they use `--set
regularizer_weight=0.01 --set mmrl_width=2048`.
"""

from typing import Any

from pretune.parts.core.arguments import LabelledBatch, Output
from pretune.parts.regularizers import Regularizer, weight_parameter


class Cosine(Regularizer):
    """KgCoOp's anchor on both sides: the images' features are held to the teacher's too."""

    name = "cosine"

    regularizer_weight = weight_parameter(0.5)

    def loss(self, output: Output, batch: LabelledBatch) -> Any:
        text = (output.text * self.frozen_text).sum(dim=-1).mean()
        image = (output.image * batch.features).sum(dim=-1).mean()
        return self.regularizer_weight * (2 - text - image)
