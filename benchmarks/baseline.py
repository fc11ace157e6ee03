"""The baseline: what CoOp's code does, on open_clip's own towers. Every step encodes the images and every position."""

from functools import partial
from typing import Any

import open_clip
import torch
from torch import Tensor
from torch.nn import functional

from pretune.backbone.compute import Compute
from pretune.features.images import Images
from pretune.parts.core.arguments import Batch, Vectors
from pretune.parts.core.part import Part
from pretune.training.trainer import Trainer


class PlainLoop:
    """It trains a trainer's model, which is a small part of the cost, so that their gradients can be compared."""

    def __init__(self, model: Any, trainer: Trainer, names: list[str], compute: Compute) -> None:
        self.model, self._text = model, getattr(model, "text", model)
        self.prompt, self._fusions = trainer.model, trainer.parts.having(Part.fuse)
        self._autocast = torch.autocast(compute.device, compute.dtype, enabled=compute.dtype != torch.float32)
        padding = "X " * (trainer.params.get("context_length", 0) - 4)
        sentences = [f"{padding}a photo of a {name}." for name in names]
        self._ids = open_clip.tokenize(sentences, model.context_length).to(compute.device)
        self._words = self._text.token_embedding(self._ids)
        replacements, frozen_text = trainer.parts.replacements, trainer.evaluator.base_candidates.frozen_text
        self._pool = replacements.pool
        self._own = [partial(replacements.class_vectors, frozen_text)] if replacements.class_vectors else []
        self._fixed_text = trainer.evaluator.base_candidates.fixed_text
        self.optimizer = torch.optim.SGD(self.prompt.parameters(), 0.002, momentum=0.9, weight_decay=5e-4, fused=True)

    def step(self, pixels: Tensor, labels: Tensor, cached: Tensor | None = None) -> None:
        self.optimizer.zero_grad()
        functional.cross_entropy(self.logits(pixels, cached), labels).backward()
        self.optimizer.step()

    def logits(self, pixels: Tensor, cached: Tensor | None = None) -> Tensor:
        vectors = self.prompt()
        with self._autocast:
            images = self._images(pixels, vectors.vision) if cached is None else cached
            if not self._fusions:
                cosines = images @ self._classes(vectors.context, vectors).T
            else:
                contexts = self._fusions[0].fuse(vectors.context, Batch(Images(placed=images), images.device.type))
                pairs = zip(contexts, images, strict=True)
                cosines = torch.stack([self._classes(context, vectors) @ image for context, image in pairs])
        logits: Tensor = self.model.logit_scale.exp() * cosines.float()
        return logits

    def _images(self, pixels: Tensor, prompts: Tensor | None) -> Tensor:
        visual = self.model.visual
        if self._pool:  # the pixels are [clips, frames, 3, height, width]
            return functional.normalize(self._pool(visual(pixels.flatten(0, 1)).unflatten(0, pixels.shape[:2])), dim=-1)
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

    def _classes(self, context: Tensor, vectors: Vectors) -> Tensor:
        if self._fixed_text is not None:
            return functional.normalize(self._fixed_text, dim=-1)
        text, own = self._text, [class_vectors() for class_vectors in self._own]

        def placed(x: Tensor, vectors: Tensor) -> Tensor:
            return torch.cat([x[:, :1], vectors.expand(len(x), -1, -1), x[:, 1 + vectors.shape[-2] :]], dim=1)

        x = placed(self._words, context) + text.positional_embedding
        for layer, block in enumerate(text.transformer.resblocks):
            if vectors.deep is not None and 1 <= layer <= len(vectors.deep):
                x = placed(x, vectors.deep[layer - 1])
            if own and layer == own[0].layer:
                x = placed(x, own[0].vectors)
            x = block(x, attn_mask=text.attn_mask)
        x = text.ln_final(x)
        if text.attn_mask is None:  # SigLIP
            return functional.normalize(text.text_projection(x[:, -1]).float(), dim=-1)
        ends = x[torch.arange(len(x)), self._ids.argmax(dim=-1)]
        return functional.normalize((ends @ text.text_projection).float(), dim=-1)
