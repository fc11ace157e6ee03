"""The one prompt model: everything that a trial trains."""

import copy
import pkgutil
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from pretune.backbone.text_tower import TextTower
from pretune.prompts.encoders import ENCODERS
from pretune.prompts.fusions import FUSIONS
from pretune.prompts.parameter import Params, Widths
from pretune.prompts.sentences import starting_tokens

_PUBLISHED_RANDOM_STD = 0.02


@dataclass(frozen=True)
class Learned:
    """What the towers receive. Encoders and couplings see neither images nor classes, so they leave only vectors."""

    context: Tensor
    """[context_length, text width]. Zero-shot's has no rows."""
    deep: Tensor | None = None
    """[depth - 1, context_length, text width]"""
    vision: Tensor | None = None
    """[depth, context_length, vision width]"""
    fusion: nn.Module | None = None

    def tensors(self) -> dict[str, Tensor]:
        vectors = {"context": self.context, "deep": self.deep, "vision": self.vision}
        weights = self.fusion.state_dict(prefix="fusion.") if self.fusion else {}
        return {name: each.detach().cpu().clone() for name, each in (vectors | weights).items() if each is not None}

    @classmethod
    def of_tensors(cls, tensors: dict[str, Tensor], params: Params, widths: Widths, device: str) -> Self:
        placed = {name: tensor.to(device) for name, tensor in tensors.items()}
        with torch.random.fork_rng(devices=[]):
            fusion = _fusion(params, widths)
        if fusion:
            weights = {
                name.removeprefix("fusion."): each for name, each in placed.items() if name.startswith("fusion.")
            }
            fusion.load_state_dict(weights)
            fusion.to(device).eval().requires_grad_(False)
        return cls(placed["context"], placed.get("deep"), placed.get("vision"), fusion)


class PromptModel(nn.Module):
    def __init__(self, params: Params, tower: TextTower, widths: Widths) -> None:
        super().__init__()
        self.context = nn.Parameter(_starting_context(params, tower))
        length, depth, vision = len(self.context), params.get("depth", 1), params.get("vision")

        self.residual = params.get("residual", False)
        self.encoders = nn.ModuleList()
        if encoder := ENCODERS.get(params.get("encoder", "none")):
            self.encoders.extend(encoder.build(widths.text, params) for _ in range(1 if params["shared"] else length))
        self.fusion = _fusion(params, widths)

        self.deep = nn.Parameter(_random_text(tower, depth - 1, length)) if depth > 1 else None
        self.vision = None
        if vision == "independent":
            self.vision = nn.Parameter(_PUBLISHED_RANDOM_STD * torch.randn(depth, length, widths.vision))
        self.couplings = nn.ModuleList()
        if vision == "coupled":
            # As published, the deeper layers' maps start as copies of one draw.
            first, deeper = (nn.Linear(widths.text, widths.vision) for _ in range(2))
            self.couplings.extend([first, *(copy.deepcopy(deeper) for _ in range(depth - 1))])

    def forward(self) -> Learned:
        context, vision = self._encoded_context(), self.vision
        if not self.couplings:
            return Learned(context, self.deep, vision, self.fusion)
        layers = [context, *(() if self.deep is None else self.deep)]
        coupled = torch.stack([couple(text) for couple, text in zip(self.couplings, layers, strict=True)])
        return Learned(context, self.deep, coupled, self.fusion)

    def fold(self) -> Learned:
        """Return what inference needs. It shares the model's weights, and so holds until the next step."""
        self.eval()
        with torch.no_grad():
            learned = self.forward()
        deep, vision = (None if each is None else each.detach() for each in (learned.deep, learned.vision))
        return Learned(learned.context.detach(), deep, vision, learned.fusion)

    def _encoded_context(self) -> Tensor:
        if not self.encoders:
            return self.context
        pieces = self.context.chunk(len(self.encoders))
        encoded = torch.cat([encoder(piece) for encoder, piece in zip(self.encoders, pieces, strict=True)])
        return self.context + encoded if self.residual else encoded


def _fusion(params: Params, widths: Widths) -> nn.Module | None:
    name = FUSIONS.get(params.get("fusion", "none"))
    return pkgutil.resolve_name(name)(widths, params) if name else None


def _starting_context(params: Params, tower: TextTower) -> Tensor:
    if params["method"] == "zeroshot":
        return torch.empty(0, tower.width)
    if tokens := starting_tokens(params, tower.tokenizer):
        return tower.embed(tokens)
    return _random_text(tower, params["context_length"])


def _random_text(tower: TextTower, *shape: int) -> Tensor:
    # The published spread suits CLIP's embeddings. SigLIP's are nine times as large, and would drown it.
    spread = max(_PUBLISHED_RANDOM_STD, tower.weights["tokens"].std().item())
    return spread * torch.randn(*shape, tower.width)
