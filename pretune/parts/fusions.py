"""A fusion gives each image a context of its own, as in CoCoOp (Zhou et al., 2022) and QNet (Shi et al.).

Each image then needs its own pass through the text tower, in prediction too. CoCoOp's meta-net turns the image's
frozen, unprompted feature into a vector m. The meta-net is a linear layer to a sixteenth of the width, a ReLU, and
another linear layer. In the formulas below, c is one vector of the context.

The two quaternion fusions, `concat` and `mlp` replace the context, and so scramble the phrase that it starts from.
`fusion_skip: true` adds c back. Unlike in CoCoOp's code, any `class_position` works. `pretune explain` shows the
context as it is before the fusion.

#### `fusion: adapter`

This is QNet's adapter ablation.

For s = c + m, the context is s + up(ReLU(down(s))), where down goes to a quarter of the width.

#### `fusion: add`

This is CoCoOp's fusion (Zhou et al., 2022). The context is c + m.

#### `fusion: concat` and `fusion: mlp`

These are QNet's ablations that join c and m side by side.

`concat` passes them through one linear layer. `mlp` adds a ReLU and a second linear layer.

#### `fusion: cross_attention`

This is QNet's cross-attention ablation, which has no meta-net.

The context is c plus the result of two-head attention from c to the frozen image tower's last tokens, which are
layer-normalised first. The attention's output layer starts at zero. A tower that is not a plain Vision Transformer is
refused before any trial.

#### `fusion: quaternion` and `fusion: quaternion_separate`

These are a reconstruction of QNet's fusion (Shi et al.).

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

from pretune.features.needs import Needs
from pretune.parts.core.arguments import Batch, Towers
from pretune.parts.core.lazy import Module, Tensor, functional, nn, torch
from pretune.parts.core.parameter import PROMPTED, Parameter
from pretune.parts.core.part import Part

FUSION_SKIP = Parameter(False, "Add the context to the fusion's output, which would otherwise replace it.")


_HEADS = 2


class Fusion(Part):
    """Gives each image a context of its own."""

    family = "fusion"
    order = 30
    requires = PROMPTED

    fusion = Parameter("none", "How each image changes the context.")


class MetaNetFusion(Fusion):
    """Combines the context with one vector for the image, which CoCoOp's meta-net makes from its feature."""

    def networks(self, width: int) -> dict[str, Module]:
        """Return those that `combine` uses, by the names that their tensors are saved under."""
        return {}

    def combine(self, context: Tensor, image: Tensor) -> Any:
        """Both are [images, context_length, width], and so is the result."""
        raise NotImplementedError

    def build(self, towers: Towers, classes: list[str]) -> Module:
        features, width = towers.feature_width, towers.text_width
        hidden = max(1, features // 16)
        meta_net = nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, width))
        return nn.ModuleDict({"meta_net": meta_net, **self.networks(width)})

    def fuse(self, context: Tensor, batch: Batch) -> Tensor:
        context, image = torch.broadcast_tensors(context, self.weights.meta_net(batch.features)[:, None])
        fused: Tensor = self.combine(context, image)
        return context + fused if self.params.get("fusion_skip") else fused


class Adapter(MetaNetFusion):
    """The sum of the context and the image, plus what a bottleneck makes of it."""

    name = "adapter"

    def networks(self, width: int) -> dict[str, Module]:
        hidden = width // 4
        return {"network": nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))}

    def combine(self, context: Tensor, image: Tensor) -> Any:
        change = self.weights.network(context + image)
        return context + image + change


class Add(MetaNetFusion):
    """The image's vector is added to each of the context's."""

    name = "add"

    def combine(self, context: Tensor, image: Tensor) -> Tensor:
        return context + image


class Concat(MetaNetFusion):
    """A linear layer takes the joined vectors back to the context's width."""

    name = "concat"

    fusion_skip = FUSION_SKIP

    def networks(self, width: int) -> dict[str, Module]:
        return {"network": nn.Sequential(nn.Linear(2 * width, width))}

    def combine(self, context: Tensor, image: Tensor) -> Any:
        return self.weights.network(torch.cat([context, image], dim=-1))


class Mlp(Concat):
    """Two layers do that."""

    name = "mlp"

    def networks(self, width: int) -> dict[str, Module]:
        return {"network": nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, width))}


class CrossAttention(Fusion):
    """The context queries the patch tokens. Over one pooled key, attention would be constant."""

    name = "cross_attention"

    def needs(self) -> Needs:
        return Needs(patches=True)

    def build(self, towers: Towers, classes: list[str]) -> Module:
        keys = towers.vision_width
        attention = nn.MultiheadAttention(towers.text_width, _HEADS, kdim=keys, vdim=keys, batch_first=True)
        # Values have a spread near 1, fifty times a CLIP embedding's. Starting at zero keeps the phrase.
        nn.init.zeros_(attention.out_proj.weight)
        return nn.ModuleDict({"attention": attention})

    def fuse(self, context: Tensor, batch: Batch) -> Tensor:
        keys = functional.layer_norm(batch.patches, batch.patches.shape[-1:])
        queries = context.expand(len(keys), -1, -1)
        attended: Tensor = self.weights.attention(queries, keys, keys, need_weights=False)[0]
        return context + attended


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
        from pretune.parts._layers import QuaternionLinear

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
