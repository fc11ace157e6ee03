"""The temporal heads of ActionCLIP (Wang et al., 2021), X-CLIP (Ni et al., 2022) and A5 (Ju et al., 2022)."""

import math

from pretune.features.needs import Needs
from pretune.kinds import Integer, Real
from pretune.parts.core.arguments import Towers
from pretune.parts.core.lazy import Module, Tensor, nn, torch
from pretune.parts.core.parameter import TRAINED, VIDEO_HEADS, Condition, Parameter, Params
from pretune.parts.core.part import Part

_HEADS = 8


class Temporal(Part):
    """A Transformer over a video's frames, which can tell their order where their mean cannot."""

    name = "temporal"
    order = 55
    requires = Condition(
        f"a method with epochs, other than {' and '.join(VIDEO_HEADS)}",
        ("method",),
        lambda params: TRAINED.holds(params) and params["method"] not in VIDEO_HEADS,
    )

    temporal = Parameter(False, "Pool a video's frames with a Transformer. actionclip and xclip always do.")
    temporal_layers = Parameter(1, "Its depth.", kind=Integer(1, 12))
    temporal_residual = Parameter(True, "Add the frames' features to its output.")
    temporal_spread = Parameter(0.02, "The standard deviation that its position vectors start with.", kind=Real(0))

    @classmethod
    def is_on(cls, params: Params) -> bool:
        return super().is_on(params) or params["method"] in VIDEO_HEADS

    def needs(self) -> Needs:
        return Needs(frames=True)

    def build(self, towers: Towers, classes: list[str]) -> Module:
        width = towers.feature_width
        blocks = nn.Sequential(*(_block(width) for _ in range(self.temporal_layers)))
        blocks.positions = nn.Parameter(self.temporal_spread * torch.randn(towers.frames, width))
        return blocks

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
