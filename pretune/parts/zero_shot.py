"""The frozen model with a fixed template, which trains nothing."""

from collections.abc import Mapping, Sequence

from pretune.backbone.tokenizer import Ids, Tokenizer
from pretune.features.sentences import template_sentences
from pretune.kinds import Text, Value
from pretune.parts.core.parameter import ALWAYS, Condition, Parameter
from pretune.parts.core.part import Part


def template_parameter(when: Mapping[str, Value] | Condition = ALWAYS) -> Parameter:
    return Parameter(
        None,
        "The prompt of zero-shot and of the regulariser's teacher. Unset, it is the data's own.",
        when=when,
        kind=Text("a sentence with {} once, for the class name", lambda template: template.count("{}") == 1),
        fill=lambda params, tokenizer, template: template,
    )


class ZeroShot(Part):
    """Each class's sentence is the template."""

    family, name = "method", "zeroshot"
    order = 85

    template = template_parameter()

    def sentences(self, classes: Sequence[str], tokenizer: Tokenizer) -> list[Ids]:
        return template_sentences(self.template, classes, tokenizer)
