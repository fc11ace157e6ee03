"""What turns gradients into steps."""

from pretune.features.needs import Needs as Needs
from pretune.kinds import Integer as Integer
from pretune.kinds import Real as Real
from pretune.kinds import Text as Text
from pretune.kinds import Value as Value
from pretune.parts.core.arguments import Batch as Batch
from pretune.parts.core.arguments import LabelledBatch as LabelledBatch
from pretune.parts.core.arguments import Output as Output
from pretune.parts.core.arguments import Towers as Towers
from pretune.parts.core.arguments import Vectors as Vectors
from pretune.parts.core.lazy import Module as Module
from pretune.parts.core.lazy import Tensor as Tensor
from pretune.parts.core.lazy import functional as functional
from pretune.parts.core.lazy import nn as nn
from pretune.parts.core.lazy import torch as torch
from pretune.parts.core.parameter import ALWAYS as ALWAYS
from pretune.parts.core.parameter import Condition as Condition
from pretune.parts.core.parameter import Parameter
from pretune.parts.core.parameter import Params as Params
from pretune.parts.core.part import Part


class Optimizer(Part):
    """Its `optimizer_for` must accept a rate that is a tensor, which is what a CUDA graph reads."""

    family = "optimizer"
    order = 65

    optimizer = Parameter("sgd", "What takes the steps. The published methods all use sgd, with a momentum of 0.9.")
