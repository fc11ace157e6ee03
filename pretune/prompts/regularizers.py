"""Losses that keep a learned prompt near a hand-written one."""

from typing import TYPE_CHECKING

from pretune.options import OneOf, Real, Text
from pretune.prompts.parameter import Condition, Parameter, when

if TYPE_CHECKING:
    from torch import Tensor

PARAMETERS = [
    Parameter("regularizer", OneOf(("none", "anchor")), "A loss that is added to the cross-entropy.", "none"),
    Parameter("regularizer_weight", Real(0), "That loss's weight.", 8.0, when("regularizer", "anchor")),
    Parameter(
        "template",
        Text("a sentence with {} once, for the class name", lambda template: template.count("{}") == 1),
        "The prompt of zero-shot and of the regulariser's teacher. Unset, it is the data's own.",
        None,
        Condition(
            "method: zeroshot, or a regularizer",
            ("method", "regularizer"),
            lambda params: params.get("regularizer") != "none",
        ),
    ),
]


def anchor_loss(learned: "Tensor", teacher: "Tensor") -> "Tensor":
    """KgCoOp's loss (Yao, Zhang and Xu, 2023) on unit text features [classes, width]: one less the mean cosine."""
    return 1 - (learned * teacher).sum(dim=-1).mean()
