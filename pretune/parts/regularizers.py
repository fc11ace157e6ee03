"""A regulariser keeps what is learned near the frozen model, which acts as a teacher.

The teacher is the frozen model with the `template`, and it sees the same view of each image. With `ensemble: true`, its
text features are the mean over the first 60 of OpenAI's 80 ImageNet templates, normalised after averaging. In the
formulas below, *w* is `regularizer_weight`.

#### `regularizer: anchor`

This is KgCoOp's loss (Yao, Zhang and Xu, 2023).

It adds *w* (1 - c) to the loss, where c is the mean cosine between the learned text features and the teacher's.

#### `regularizer: cosine`

This is MMRL's regulariser (Guo and Gu, 2025).

It adds the same term as `anchor`, and a second such term for the cosine between the images' features and the teacher's.

MMRL's authors pick *w* for each data set, and the default of 0.5 is theirs for Caltech-101. The presets `mmrl` and
`mmrlpp` also have theirs for EuroSAT, Flowers102 and DTD.

#### `regularizer: mimic`

This is the first stage of AnchorOPT (Li et al., 2025), in which no image has a say.

It takes the place of the cross-entropy. The loss is *w* times the mean squared difference between the learned unit text
features and the teacher's. The authors' teacher is ten descriptions of each base class, so give `descriptions`. Without
them, this regulariser's teacher is the mean of the 60 templates.

#### `regularizer: prograd`

This is ProGrad's rule (Zhu et al., 2023), which lets no step work against the teacher.

Let g be the gradient of the cross-entropy, and k the gradient of the cross-entropy against the teacher's probabilities.
For each tensor with g·k < 0, the step uses g - *w* (g·k / k·k) k. A *w* above 1 overshoots.

pretune leaves g alone when k is less than 1e-4 times its size, as happens while the prompt still equals the teacher.
The published code divides regardless. The method `prograd` follows its authors' script, which is for ResNet-50.

#### `regularizer: self`

These are PromptSRC's three losses (Khattak et al., 2023).

It adds *w* (25 Lt + 10 Li + Lk) to the loss. Lt and Li are the mean absolute differences from the teacher's unit text
features and unit image features. Lk is the KL divergence from the teacher's probabilities, averaged over both the batch
and the classes. This regulariser turns on `ensemble` and `average`, unless you set them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from pretune.features.needs import Needs
from pretune.kinds import Real
from pretune.parts.core.arguments import Batch, CrossEntropy, LabelledBatch, Output
from pretune.parts.core.lazy import Tensor, functional, torch
from pretune.parts.core.parameter import PROMPTED_OR_TUNED, Parameter
from pretune.parts.core.part import Part
from pretune.parts.zero_shot import template_parameter

_ENSEMBLE_SIZE = 60


# A teacher's gradient this much smaller than the task's, in squared norm, is rounding and has no direction.
_NEGLIGIBLE = 1e-8

_TEXT_WEIGHT, _IMAGE_WEIGHT = 25, 10


def weight_parameter(published: float) -> Parameter:
    return Parameter(published, "The regulariser's strength.", kind=Real(0))


def ensemble_parameter(default: bool) -> Parameter:
    return Parameter(default, f"The regulariser's teacher averages {_ENSEMBLE_SIZE} templates, rather than read one.")


@cache
def ensemble_templates() -> tuple[str, ...]:
    """PromptSRC's templates are the first 60 of the 80 that OpenAI wrote for ImageNet."""
    from open_clip import OPENAI_IMAGENET_TEMPLATES

    return tuple(template("{}") for template in OPENAI_IMAGENET_TEMPLATES[:_ENSEMBLE_SIZE])


class Regularizer(Part):
    """Compares the prompt's output with the frozen model's under a template."""

    family = "regularizer"
    order = 80
    requires = PROMPTED_OR_TUNED

    regularizer = Parameter(
        "none",
        "What keeps training near the frozen model: KgCoOp's loss (anchor), MMRL's (cosine), ProGrad's rule "
        "(prograd), PromptSRC's losses (self), or AnchorOPT's (mimic).",
    )
    regularizer_weight = weight_parameter(1.0)
    ensemble = ensemble_parameter(False)
    template = template_parameter(when={"ensemble": False})

    def needs(self) -> Needs:
        return Needs(features=True, templates=ensemble_templates() if self.ensemble else (self.template,))

    def teacher_logits(self, output: Output, batch: Batch) -> Tensor:
        return output.scale * batch.features @ self.frozen_text.T


class Anchor(Regularizer):
    """One less the mean cosine between the classes' features and the teacher's."""

    name = "anchor"

    regularizer_weight = weight_parameter(8.0)

    def needs(self) -> Needs:
        return replace(super().needs(), features=False)

    def loss(self, output: Output, batch: LabelledBatch) -> Any:
        cosines = (output.text * self.frozen_text).sum(dim=-1)
        return self.regularizer_weight * (1 - cosines.mean())


class Cosine(Regularizer):
    """KgCoOp's anchor on both sides: the images' features are held to the teacher's too."""

    name = "cosine"

    regularizer_weight = weight_parameter(0.5)

    def loss(self, output: Output, batch: LabelledBatch) -> Any:
        text = (output.text * self.frozen_text).sum(dim=-1).mean()
        image = (output.image * batch.features).sum(dim=-1).mean()
        return self.regularizer_weight * (2 - text - image)


class Mimic(Regularizer):
    """The classes' features learn to be the teacher's, and nothing else."""

    name = "mimic"

    regularizer_weight = weight_parameter(1000.0)
    ensemble = ensemble_parameter(True)

    def needs(self) -> Needs:
        return replace(super().needs(), features=False)

    def cross_entropy(self, inputs: CrossEntropy, batch: LabelledBatch) -> CrossEntropy:
        return replace(inputs, weight=0)

    def loss(self, output: Output, batch: LabelledBatch) -> Any:
        return self.regularizer_weight * (output.text - self.frozen_text).square().mean()


class ProGrad(Regularizer):
    """No step may work against agreement with the teacher's predictions."""

    name = "prograd"

    def gradients(
        self, output: Output, batch: Batch, weights: list[Tensor], gradients_of: Callable[[Tensor], Sequence[Tensor]]
    ) -> None:
        teacher = self.teacher_logits(output, batch).softmax(dim=1)
        distillation = functional.cross_entropy(output.logits, teacher)
        for weight, gradient in zip(weights, gradients_of(distillation), strict=True):
            if weight.grad is not None:
                weight.grad = without_conflict(weight.grad, gradient, self.regularizer_weight)


def without_conflict(task: Tensor, teacher: Tensor, weight: float) -> Tensor:
    """Take from the task's gradient the part that works against the teacher's."""
    agreement, size = (task * teacher).sum(), teacher.square().sum()
    conflicts = (agreement < 0) & (size > _NEGLIGIBLE * task.square().sum())
    return task - weight * torch.where(conflicts, agreement / size, 0) * teacher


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
