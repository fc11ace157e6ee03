"""The baseline for tuning inside the towers: a copy of open_clip's CLIP, whose whole towers run at every step."""

import copy
import math
from typing import Any

import open_clip
import torch
from torch import Tensor, nn
from torch.nn import functional

from pretune.parts.core.part import OptimizerPart
from pretune.training.trainer import Trainer


class LoraAttention(nn.Module):
    """As in CLIP-LoRA, it replaces torch's attention, whose three projections are one matrix."""

    def __init__(self, attention: nn.MultiheadAttention, down: Tensor, up: Tensor, dropout: float) -> None:
        super().__init__()
        self.attention, self.dropout = attention, dropout
        self.down, self.up = nn.Parameter(down.detach().clone()), nn.Parameter(up.detach().clone())

    def forward(self, x: Tensor, attn_mask: Tensor | None) -> Tensor:
        frozen, scale = self.attention, 1 / math.sqrt(self.down.shape[1])
        outputs = functional.linear(x, frozen.in_proj_weight, frozen.in_proj_bias).chunk(3, dim=-1)
        query, key, value = (
            (output + scale * functional.dropout(x, self.dropout) @ down.T @ up.T)
            .unflatten(-1, (frozen.num_heads, -1))
            .transpose(1, 2)
            for output, down, up in zip(outputs, self.down, self.up, strict=True)
        )
        attended = functional.scaled_dot_product_attention(query, key, value, attn_mask)
        result: Tensor = frozen.out_proj(attended.transpose(1, 2).flatten(2))
        return result


class PlainTuning:
    """It starts from a trainer's weights and takes its classes for each step, so that their losses can be compared."""

    def __init__(self, model: Any, trainer: Trainer, names: list[str]) -> None:
        self._frozen, self._model, self._trainer = model, copy.deepcopy(model), trainer
        self._part: Any = next(part for part in trainer.parts if part.family == "tuning")
        self._ids = open_clip.tokenize([f"a photo of a {name}." for name in names])
        self._frozen_text = model.encode_text(self._ids, normalize=True)
        self._blocks = {"image": self._model.visual.transformer.resblocks, "text": self._model.transformer.resblocks}
        self._lora = nn.ModuleDict()
        self.optimizer = trainer.parts.the(OptimizerPart).optimizer_for(self._trained())

    def step(self, pixels: Tensor, labels: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        loss = self._loss(pixels, labels)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def _trained(self) -> list[Tensor]:
        model, part = self._model, self._part
        if part.name == "mmrl":
            return [*part.weights.parameters()]
        if part.name == "lora":
            for side, blocks in self._blocks.items():
                factors = zip(blocks, part.weights[side]["down"], part.weights[side]["up"], strict=True)
                own = (LoraAttention(block.attn, down, up, part.lora_dropout) for block, down, up in factors)
                self._lora[side] = nn.ModuleList(own)
            return [weight for weight in self._lora.parameters() if weight.requires_grad]
        upper = [block for blocks in self._blocks.values() for block in blocks[part.first :]]
        modules = nn.ModuleList([*upper, model.ln_final, model.visual.ln_post])
        return [each.requires_grad_() for each in (*modules.parameters(), model.text_projection, model.visual.proj)]

    def _loss(self, pixels: Tensor, labels: Tensor) -> Tensor:
        model, ids, scale = self._model, self._ids, self._model.logit_scale.exp()
        tokens = self._through("image", model.visual._embeds(pixels))
        image = functional.normalize(model.visual.ln_post(tokens[:, 0]) @ model.visual.proj)
        if step_classes := self._trainer.parts.replacements.step_classes:
            kept, _ = step_classes(image, labels)
            ids, labels = ids[kept], torch.searchsorted(kept, labels)
        words = self._through("text", model.token_embedding(ids) + model.positional_embedding)
        inserted = words.shape[1] - ids.shape[1]
        ends = words[torch.arange(len(ids)), ids.argmax(dim=1) + inserted]
        text = functional.normalize(model.ln_final(ends) @ model.text_projection)
        error = functional.cross_entropy(scale * image @ text.T, labels)
        if not inserted:
            return error

        mean = model.visual.ln_post(tokens[:, 1 : 1 + inserted]).mean(dim=1)
        second = functional.normalize(mean @ self._part.weights.projection.T)
        frozen_image = self._frozen.encode_image(pixels, normalize=True)
        drift = 2 - (image * frozen_image).sum(dim=1).mean() - (text * self._frozen_text).sum(dim=1).mean()
        weight = self._trainer.params["regularizer_weight"]
        loss: Tensor = 0.7 * error + 0.3 * functional.cross_entropy(scale * second @ text.T, labels) + weight * drift
        return loss

    def _through(self, side: str, x: Tensor) -> Tensor:
        part = self._part
        for layer, block in enumerate(self._blocks[side]):
            if part.name == "mmrl" and layer >= part.first:
                tokens = part.weights[side][layer - part.first](part.weights.shared).expand(len(x), -1, -1)
                x = torch.cat([x[:, :1], tokens, x[:, 1 + (layer > part.first) * tokens.shape[1] :]], dim=1)
            mask = torch.full((x.shape[1],) * 2, -math.inf).triu(1) if side == "text" else None
            if part.name == "lora":
                attentions: Any = self._lora[side]
                x = x + attentions[layer](block.ln_1(x), mask)
                x = x + block.mlp(block.ln_2(x))
            else:
                x = block(x, attn_mask=mask)
        return x
