"""What turns gradients into steps."""

from pretune.parts.core.parameter import Parameter
from pretune.parts.core.part import Part


class Optimizer(Part):
    """Its `optimizer_for` must accept a rate that is a tensor, which is what a CUDA graph reads."""

    family = "optimizer"
    order = 65

    optimizer = Parameter("sgd", "What takes the steps. sgd has a momentum of 0.9, and adam an epsilon of 0.001.")
