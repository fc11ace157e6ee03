"""What turns gradients into steps."""

from pretune.parts.core.parameter import Parameter
from pretune.parts.core.part import Part


class Optimizer(Part):
    """Its `optimizer_for` must accept a rate that is a tensor, which is what a CUDA graph reads."""

    family = "optimizer"
    order = 65

    optimizer = Parameter("sgd", "What takes the steps. The published methods all use sgd, with a momentum of 0.9.")
