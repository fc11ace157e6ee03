"""With `balance: true`, the prompt does not learn to favour classes that have more shots.

During training, the logarithm of each class's number of shots is added to its logit. This is logit adjustment (Menon et
al., 2021), and is not part of any published method here.
"""

from dataclasses import replace

from pretune.parts.core.arguments import CrossEntropy, LabelledBatch
from pretune.parts.core.parameter import Parameter
from pretune.parts.core.part import Part


class Balance(Part):
    """Given the classes' frequencies in training, the prompt need not learn them."""

    name = "balance"
    order = 70

    balance = Parameter(False, "Keep classes with more shots from being favoured.")

    def cross_entropy(self, inputs: CrossEntropy, batch: LabelledBatch) -> CrossEntropy:
        return replace(inputs, logits=inputs.logits + batch.class_sizes.clamp(min=1).log())
