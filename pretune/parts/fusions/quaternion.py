"""A reconstruction of QNet's fusion (Shi et al.)."""

from typing import Any

from pretune.parts.core.lazy import Module, Tensor, nn, torch
from pretune.parts.core.parameter import Parameter
from pretune.parts.fusions import FUSION_SKIP, MetaNetFusion


class _QuaternionFusion(MetaNetFusion):
    """What the joint and the separate form share."""

    fusion_skip = FUSION_SKIP
    zero_real_axis = Parameter(True, "Keep the data off the quaternions' real axis.")
    quaternion_init = Parameter(["glorot", "he"], "The scale of the first weights.")
    quaternion_modulus = Parameter(["uniform", "chi"], "The distribution of the first weights' size.")

    def layer(self, width: int, outputs: int) -> Module:
        """With the real axis zeroed, as many zeros as data go in front, so the data lies on j and k."""
        from pretune.parts.fusions._quaternion_layer import QuaternionLinear

        zeros = width if self.zero_real_axis else 0
        linear = QuaternionLinear(zeros + width, outputs, self.quaternion_init, self.quaternion_modulus)
        return nn.Sequential(nn.ZeroPad1d((zeros, 0)), linear)


class Joint(_QuaternionFusion):
    """The sum of the context and the image passes one quaternion layer."""

    name = "quaternion"

    def networks(self, width: int) -> dict[str, Module]:
        return {"layer": self.layer(width, width)}

    def combine(self, context: Tensor, image: Tensor) -> Any:
        return self.weights.layer(context + image)


class Separate(_QuaternionFusion):
    """Each passes a layer of its own, and gives half of the result."""

    name = "quaternion_separate"

    def networks(self, width: int) -> dict[str, Module]:
        return {"text": self.layer(width, width // 2), "image": self.layer(width, width // 2)}

    def combine(self, context: Tensor, image: Tensor) -> Tensor:
        return torch.cat([self.weights.text(context), self.weights.image(image)], dim=-1)
