"""The baseline: what CoOp's code does, on open_clip's own towers. Every step encodes the images and every position."""

from typing import Any

import open_clip
import torch
from torch import Tensor
from torch.nn import functional

from pretune.backbone.compute import Compute
from pretune.prompts.model import Learned, PromptModel


class PlainLoop:
    """It has pretune's prompt model, which is a small part of the cost, so that their gradients can be compared."""

    def __init__(self, model: Any, prompt: PromptModel, names: list[str], compute: Compute) -> None:
        self.model, self.prompt, self._text = model, prompt, getattr(model, "text", model)
        self._autocast = torch.autocast(compute.device, compute.dtype, enabled=compute.dtype != torch.float32)
        sentences = [f"a photo of a {name}." for name in names]
        self._ids = open_clip.tokenize(sentences, model.context_length).to(compute.device)
        self._words = self._text.token_embedding(self._ids)
        self.optimizer = torch.optim.SGD(prompt.parameters(), 0.002, momentum=0.9, weight_decay=5e-4)

    def step(self, pixels: Tensor, labels: Tensor, cached: Tensor | None = None) -> None:
        self.optimizer.zero_grad()
        functional.cross_entropy(self.logits(pixels, cached), labels).backward()
        self.optimizer.step()

    def logits(self, pixels: Tensor, cached: Tensor | None = None) -> Tensor:
        learned = self.prompt()
        with self._autocast:
            images = self._images(pixels, learned.vision) if cached is None else cached
            if learned.fusion is None:
                cosines = images @ self._classes(learned.context, learned).T
            else:
                pairs = zip(learned.fusion(learned.context, images), images, strict=True)
                cosines = torch.stack([self._classes(context, learned) @ image for context, image in pairs])
        logits: Tensor = self.model.logit_scale.exp() * cosines.float()
        return logits

    def _images(self, pixels: Tensor, prompts: Tensor | None) -> Tensor:
        visual = self.model.visual
        if prompts is None:
            return functional.normalize(visual(pixels).float(), dim=-1)
        x = visual._embeds(pixels)
        patches = x.shape[1]
        for layer, block in enumerate(visual.transformer.resblocks):
            if layer < len(prompts):
                vectors = prompts[layer] if layer else visual.ln_pre(prompts[0])
                x = torch.cat([x[:, :patches], vectors.expand(len(x), -1, -1)], dim=1)
            x = block(x)
        return functional.normalize((visual.ln_post(x[:, 0]) @ visual.proj).float(), dim=-1)

    def _classes(self, context: Tensor, learned: Learned) -> Tensor:
        text = self._text

        def placed(x: Tensor, vectors: Tensor) -> Tensor:
            return torch.cat([x[:, :1], vectors.expand(len(x), -1, -1), x[:, 1 + len(vectors) :]], dim=1)

        x = placed(self._words, context) + text.positional_embedding
        for layer, block in enumerate(text.transformer.resblocks):
            if learned.deep is not None and 1 <= layer <= len(learned.deep):
                x = placed(x, learned.deep[layer - 1])
            x = block(x, attn_mask=text.attn_mask)
        x = text.ln_final(x)
        if text.attn_mask is None:  # SigLIP
            return functional.normalize(text.text_projection(x[:, -1]).float(), dim=-1)
        ends = x[torch.arange(len(x)), self._ids.argmax(dim=-1)]
        return functional.normalize((ends @ text.text_projection).float(), dim=-1)
