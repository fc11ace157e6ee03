"""This is CoCoOp's fusion (Zhou et al., 2022). The context is c + m."""

from pretune.parts.core.lazy import Tensor
from pretune.parts.fusions import MetaNetFusion


class Add(MetaNetFusion):
    """The image's vector is added to each of the context's."""

    name = "add"

    def combine(self, context: Tensor, image: Tensor) -> Tensor:
        return context + image
