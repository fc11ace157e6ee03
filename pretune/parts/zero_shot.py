"""The `template` is the fixed sentence that the frozen model reads for each class.

Methods without a context classify with it. Regularisers, blending and some other parts use it to ask the frozen model.
By default it is the data's own: CoOp's template for a benchmark, `a handwritten digit {}.` for digits,
`a shape on a {} background.` for backdrops, and otherwise `a photo of a {}.`.
"""

from collections.abc import Mapping, Sequence

from pretune.backbone.tokenizer import Ids, Tokenizer
from pretune.features.sentences import template_sentences
from pretune.kinds import Text, Value
from pretune.parts.core.arguments import Towers
from pretune.parts.core.parameter import (
    ALWAYS,
    FROZEN_PROMPT,
    UNPROMPTED,
    VIDEO_HEADS,
    Condition,
    Parameter,
    base_method,
)
from pretune.parts.core.part import SentencePart


def template_parameter(when: Mapping[str, Value] | Condition = ALWAYS) -> Parameter:
    return Parameter(
        None,
        "The sentence that the frozen model reads for each class. By default it is the data's own.",
        when=when,
        kind=Text("a sentence with {} once, for the class name", lambda template: template.count("{}") == 1),
        fill=lambda params, tokenizer, template: template,
    )


class ZeroShot(SentencePart):
    """Each class's sentence is the template."""

    name = "zeroshot"
    order = 85
    requires = UNPROMPTED
    also_reads = ("tuning",)

    template = template_parameter()

    def check(self, towers: Towers) -> list[str]:
        method = base_method(self.params)
        if self.params.get("tuning") != "none" or method in (*VIDEO_HEADS, FROZEN_PROMPT):
            return []
        return [f"method: {method} has no context, so tuning: none leaves it nothing to train. Use another of either."]

    def sentences(self, classes: Sequence[str], tokenizer: Tokenizer) -> list[Ids]:
        return template_sentences(self.template, classes, tokenizer)
