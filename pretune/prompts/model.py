"""The one prompt model: everything that a trial trains."""

import importlib

import torch
from torch import Tensor, nn

from pretune.backbone.text_tower import TextTower
from pretune.prompts.encoders import ENCODERS
from pretune.prompts.parameter import Params
from pretune.prompts.sentences import starting_tokens

_PUBLISHED_RANDOM_STD = 0.02


class PromptModel(nn.Module):
    def __init__(self, params: Params, tower: TextTower) -> None:
        super().__init__()
        self.context = nn.Parameter(_starting_context(params, tower))
        self.residual = params.get("residual", False)
        self.encoders = nn.ModuleList()
        if encoder := ENCODERS.get(params.get("encoder", "none")):
            build = importlib.import_module(encoder.module).build
            self.encoders.extend(
                build(tower.width, params) for _ in range(1 if params["shared"] else len(self.context))
            )

    def forward(self) -> Tensor:
        """Return the context as the text tower receives it: [context_length, width]."""
        if not self.encoders:
            return self.context
        pieces = self.context.chunk(len(self.encoders))
        encoded = torch.cat([encoder(piece) for encoder, piece in zip(self.encoders, pieces, strict=True)])
        return self.context + encoded if self.residual else encoded

    def fold(self) -> Tensor:
        """Return the context for inference. An encoder sees neither images nor classes, so this is all it leaves."""
        self.eval()
        with torch.no_grad():
            return self.forward().clone()


def _starting_context(params: Params, tower: TextTower) -> Tensor:
    if params["method"] == "zeroshot":
        return torch.empty(0, tower.width)
    if tokens := starting_tokens(params, tower.tokenizer):
        return tower.embed(tokens)
    # The published spread suits CLIP's embeddings. SigLIP's are nine times as large, and would drown it.
    spread = max(_PUBLISHED_RANDOM_STD, tower.weights["tokens"].std().item())
    return spread * torch.randn(params["context_length"], tower.width)
