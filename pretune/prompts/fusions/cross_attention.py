"""QNet's cross-attention ablation. The context queries the patch tokens: over one pooled key, attention is constant."""

from torch import Tensor, nn
from torch.nn import functional

from pretune.prompts.parameter import Params, Widths

_HEADS = 2


class CrossAttention(nn.Module):
    def __init__(self, widths: Widths, params: Params) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(
            widths.text, _HEADS, kdim=widths.vision, vdim=widths.vision, batch_first=True
        )
        # Values have a spread near 1, fifty times a CLIP embedding's. Starting at zero keeps the phrase.
        nn.init.zeros_(self.attention.out_proj.weight)

    def forward(self, context: Tensor, patches: Tensor) -> Tensor:
        keys = functional.layer_norm(patches, patches.shape[-1:])
        attended: Tensor = self.attention(context.expand(len(keys), -1, -1), keys, keys, need_weights=False)[0]
        return context + attended
