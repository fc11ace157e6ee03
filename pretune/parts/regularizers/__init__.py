"""A regulariser keeps what is learned near the frozen model, which acts as a teacher.

The teacher is the frozen model with the `template`, and it sees the same view of each image. With `ensemble: true`, its
text features are the mean over the first 60 of OpenAI's 80 ImageNet templates, normalised after averaging. In the
formulas below, *w* is `regularizer_weight`.
"""

from functools import cache

from pretune.features.needs import Needs
from pretune.kinds import Real
from pretune.parts.core.arguments import Batch, Output
from pretune.parts.core.lazy import Tensor
from pretune.parts.core.parameter import PROMPTED_OR_TUNED, Parameter
from pretune.parts.core.part import Part
from pretune.parts.zero_shot import template_parameter

_ENSEMBLE_SIZE = 60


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
        "(prograd), or PromptSRC's losses (self).",
    )
    regularizer_weight = weight_parameter(1.0)
    ensemble = ensemble_parameter(False)
    template = template_parameter(when={"ensemble": False})

    def needs(self) -> Needs:
        return Needs(features=True, templates=ensemble_templates() if self.ensemble else (self.template,))

    def teacher_logits(self, output: Output, batch: Batch) -> Tensor:
        return output.scale * batch.features @ self.frozen_text.T
