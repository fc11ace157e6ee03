"""With `label_smoothing: s`, training aims at a softened label (Szegedy et al., 2016).

The label has 1 - s on the true class, and the remaining s spread evenly over all the base classes.
"""

from dataclasses import replace

from pretune.kinds import Real
from pretune.parts.core.arguments import CrossEntropy, LabelledBatch
from pretune.parts.core.lazy import torch
from pretune.parts.core.parameter import Parameter
from pretune.parts.core.part import Part


class LabelSmoothing(Part):
    """Keeps a prompt from growing ever more certain of its few shots."""

    name = "label_smoothing"

    label_smoothing = Parameter(
        0.0, "The share of each label that is spread over all the classes.", kind=Real(0, below=1)
    )

    def cross_entropy(self, inputs: CrossEntropy, batch: LabelledBatch) -> CrossEntropy:
        classes, targets, share = inputs.logits.shape[1], inputs.targets, self.label_smoothing
        if targets.dim() == 1:
            targets = targets[:, None] == torch.arange(classes, device=targets.device)
        return replace(inputs, targets=(1 - share) * targets + share / classes)
