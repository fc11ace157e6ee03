"""The optimiser turns gradients into steps. Every optimiser follows the same schedule of learning rates."""

from pretune.parts.core.parameter import Parameter
from pretune.parts.core.part import OptimizerPart


class Optimizer(OptimizerPart):
    """A subclass says which."""

    family = "optimizer"
    order = 65

    optimizer = Parameter("sgd", "The optimiser. sgd has a momentum of 0.9, and adam an epsilon of 0.001.")
