"""A temporal head lets a video's feature depend on the order of its frames.

By default a video's feature is the mean of its frames' features, which is blind to their order. With `temporal: true`,
the frames' raw features F and learned position vectors E pass through T, a stack of `temporal_layers` Transformer
layers like CLIP's. The feature is then the mean of F + T(F + E), or of T(F + E) with `temporal_residual: false`. Each
frame's feature is cached, so a step does not run the image tower. A still image counts as a video that does not move.

Each layer's two output maps start at zero, and E has its mean over the frames taken out. So training starts exactly at
the mean of the frames. The published learning rates and `temporal_spread` suit thousands of steps, and not a few clips.

Three methods use only the head of a published model, with pretune's own schedule and loss. **pretune claims none of
their published figures.**

- `actionclip` (Wang et al., 2021) leaves out the tuning of both towers, the 16 templates, and the contrastive loss
  within a batch.
- `xclip` (Ni et al., 2022) leaves out the tuning of the image tower, attention across frames inside it, the prompts
  that read the video, mixup and cutmix. Its batch of 32 is pretune's choice.
- `a5` (Ju et al., 2022) leaves out the fixed temperature of 0.07, and the context's standard deviation of 0.01. It
  trains for 50 epochs, where the authors take 1,100 steps on 16 frames.
"""

import math

from pretune.features.needs import Needs
from pretune.kinds import Integer, Real
from pretune.parts.core.arguments import Replacements, Towers
from pretune.parts.core.lazy import Module, Tensor, nn, torch
from pretune.parts.core.parameter import METHOD_KEYS, TRAINED, VIDEO_HEADS, Condition, Parameter, Params, base_method
from pretune.parts.core.part import Part

_HEADS = 8


class Temporal(Part):
    """A Transformer over a video's frames, which can tell their order where their mean cannot."""

    name = "temporal"
    order = 55
    requires = Condition(
        f"a method with epochs, other than {' and '.join(VIDEO_HEADS)}",
        METHOD_KEYS,
        lambda params: TRAINED.holds(params) and base_method(params) not in VIDEO_HEADS,
    )

    temporal = Parameter(False, "Pool a video's frames with a Transformer. actionclip and xclip always do.")
    temporal_layers = Parameter(1, "The number of layers in the temporal head.", kind=Integer(1, 12))
    temporal_residual = Parameter(True, "Add the frames' features to the temporal head's output.")
    temporal_spread = Parameter(
        0.02, "The standard deviation that the temporal head's position vectors start with.", kind=Real(0)
    )

    @classmethod
    def is_on(cls, params: Params) -> bool:
        return super().is_on(params) or base_method(params) in VIDEO_HEADS

    def needs(self) -> Needs:
        return Needs(frames=True)

    def build(self, towers: Towers, classes: list[str]) -> Module:
        width = towers.feature_width
        blocks = nn.Sequential(*(_block(width) for _ in range(self.temporal_layers)))
        blocks.positions = nn.Parameter(self.temporal_spread * torch.randn(towers.frames, width))
        return blocks

    def replacements(self) -> Replacements:
        return Replacements(pool=self.pool)

    def pool(self, frames: Tensor) -> Tensor:
        """The positions lose their mean, so that training starts at mean pooling whatever their spread."""
        positions = self.weights.positions - self.weights.positions.mean(dim=0)
        encoded: Tensor = self.weights(frames + positions)
        return (frames + encoded if self.temporal_residual else encoded).mean(dim=1)


def _block(width: int) -> Module:
    """Return one of CLIP's layers, which at first changes nothing."""
    from pretune.parts._layers import QuickGelu

    heads = math.gcd(width, _HEADS)
    block = nn.TransformerEncoderLayer(width, heads, 4 * width, 0, QuickGelu(), batch_first=True, norm_first=True)
    for weight in (*block.self_attn.out_proj.parameters(), *block.linear2.parameters()):
        nn.init.zeros_(weight)
    return block
