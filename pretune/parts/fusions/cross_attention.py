"""This is QNet's cross-attention ablation, which has no meta-net.

The context is c plus the result of two-head attention from c to the frozen image tower's last tokens, which are
layer-normalised first. The attention's output layer starts at zero. A tower that is not a plain Vision Transformer is
refused before any trial.
"""

from pretune.features.needs import Needs
from pretune.parts.core.arguments import Batch, Towers
from pretune.parts.core.lazy import Module, Tensor, functional, nn
from pretune.parts.fusions import Fusion

_HEADS = 2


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
