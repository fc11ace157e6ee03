"""Ways to keep a learned prompt near the frozen model, which acts as a teacher. `losses` computes them."""

from pretune.kinds import Flag, OneOf, Real, Text
from pretune.prompts.optimizer import PAST_WARM_UP
from pretune.prompts.parameter import Condition, Parameter, Params, when

_WEIGHTS = {"anchor": 8.0, "prograd": 1.0, "self": 1.0}
_REGULARIZED = when("regularizer", *_WEIGHTS)


def _is_self(params: Params) -> bool:
    return params.get("regularizer") == "self"


PARAMETERS = [
    Parameter(
        "regularizer", OneOf(("none", *_WEIGHTS)), "KgCoOp's loss, ProGrad's rule, or PromptSRC's losses.", "none"
    ),
    Parameter(
        "regularizer_weight",
        Real(0),
        "Its strength. By default 8 for anchor, and 1, which is as published, for the others.",
        lambda params: _WEIGHTS[params["regularizer"]],
        _REGULARIZED,
    ),
    Parameter(
        "ensemble", Flag(), "The teacher averages 60 templates. By default only for self.", _is_self, _REGULARIZED
    ),
    Parameter(
        "template",
        Text("a sentence with {} once, for the class name", lambda template: template.count("{}") == 1),
        "The prompt of zero-shot and of the regulariser's teacher. Unset, it is the data's own.",
        None,
        Condition(
            "method: zeroshot, or a regularizer with ensemble: false",
            ("method", "regularizer", "ensemble"),
            lambda params: params.get("regularizer") != "none" and not params.get("ensemble"),
        ),
    ),
    Parameter(
        "average",
        Flag(),
        "End on a Gaussian average over the epochs. By default only for self.",
        _is_self,
        PAST_WARM_UP,
    ),
]
