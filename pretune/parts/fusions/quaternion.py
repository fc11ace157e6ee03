"""These are a reconstruction of QNet's fusion (Shi et al.).

`quaternion` passes c + m through one quaternion layer. `quaternion_separate` passes c and m each through a quaternion
layer to half the width, and joins the results.

Only QNet's supplement was available, and not its main paper or its code. **pretune claims none of its published
figures.** The method `qnet` has the published 2.93 million parameters. That supports the list of its parts, but not how
they are wired.

| What the supplement says | What pretune chose |
| --- | --- |
| Both towers have prompts, in one layer or several. | MaPLe's coupling, with 2 vectors. Depth 7 fits the count. |
| Text and image are fused in quaternion space. | One quaternion layer acts on c + m, with CoCoOp's meta-net. |
| Zeroing the real axis helps. | `zero_real_axis` puts as many zeros as data in front. |
| The first weights have the scale s = 1/√(2(in + out)), or 1/√(2 in). | These are `quaternion_init: glorot` and `he`. |
| A weight's size φ is drawn from [-s, s], but has a variance of 4s². | `quaternion_modulus` follows either one. |
| It names the ablations, and two attention heads. | All their widths, and attention over the patch tokens. |
| It gives no schedule. | MaPLe's learning rate, 7 epochs and a batch of 1. |

With `zero_real_axis` the data lies on the axes j and k, and without it the data fills all four axes. In the scales, in
and out count quaternions. Each weight starts as φ (cos t + u sin t), where the angle t and the pure unit quaternion u
are uniform. The two statements about φ disagree twelvefold. `quaternion_modulus: uniform` follows the first, and `chi`
the second.
"""

from typing import Any

from pretune.parts.core.lazy import Module, Tensor, nn, torch
from pretune.parts.core.parameter import Parameter
from pretune.parts.fusions import FUSION_SKIP, MetaNetFusion


class _QuaternionFusion(MetaNetFusion):
    """What the joint and the separate form share."""

    fusion_skip = FUSION_SKIP
    zero_real_axis = Parameter(True, "Keep the data off the quaternions' real axis.")
    quaternion_init = Parameter(["glorot", "he"], "The scale of the quaternion layer's first weights.")
    quaternion_modulus = Parameter(
        ["uniform", "chi"], "The distribution of the size of the quaternion layer's first weights."
    )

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
