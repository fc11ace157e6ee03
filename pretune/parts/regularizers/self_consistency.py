"""These are PromptSRC's three losses (Khattak et al., 2023).

It adds *w* (25 Lt + 10 Li + Lk) to the loss. Lt and Li are the mean absolute differences from the teacher's unit text
features and unit image features. Lk is the KL divergence from the teacher's probabilities, averaged over both the batch
and the classes. This regulariser turns on `ensemble` and `average`, unless you set them.
"""

from typing import Any

from pretune.parts.core.arguments import LabelledBatch, Output
from pretune.parts.core.lazy import functional
from pretune.parts.regularizers import Regularizer, ensemble_parameter

_TEXT_WEIGHT, _IMAGE_WEIGHT = 25, 10


class SelfConsistency(Regularizer):
    """Holds the text features, the image features and the predictions to the teacher's, each by a mean."""

    name = "self"

    ensemble = ensemble_parameter(True)

    def loss(self, output: Output, batch: LabelledBatch) -> Any:
        student = output.logits.log_softmax(dim=1)
        teacher = self.teacher_logits(output, batch).log_softmax(dim=1)
        divergence = functional.kl_div(student, teacher, reduction="none", log_target=True).mean()
        text = (output.text - self.frozen_text).abs().mean()
        image = (output.image - batch.features).abs().mean()
        return self.regularizer_weight * (_TEXT_WEIGHT * text + _IMAGE_WEIGHT * image + divergence)
