"""The one prompted image tower. It is the source library's own module, and prompts enter it through hooks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pretune.backbone.compute import Compute, tokens_a_chunk
from pretune.backbone.linear import FrozenProducts
from pretune.backbone.preprocess import Preprocess

Clip = NDArray[np.uint8]
"""[frames, 3, height, width]. An image is a clip of one frame."""


@dataclass(frozen=True)
class Blocks:
    """Where prompts enter a Vision Transformer. Each block maps [images, tokens, width] to the same shape."""

    layers: Sequence[nn.Module]
    entry_norm: nn.Module
    """What the tokens pass through between their position embeddings and the first block."""
    width: int
    tokens: int


@dataclass(frozen=True)
class ImageTower:
    """A frozen encoder from images and videos to features, which takes prompts if it has `blocks`."""

    module: nn.Module
    """From normalised pixels to unnormalised features."""
    preprocess: Preprocess
    blocks: Blocks | None
    """Only a plain Vision Transformer has them."""

    def encode(self, clips: Sequence[Clip], compute: Compute, prompts: Tensor | None = None) -> Tensor:
        """Return unit features [clips, width], given any prompts as [depth, vectors, width].

        As in ViFi-CLIP, frames are encoded apart and then averaged.
        """
        frames = self._all_frames(clips, compute, prompts)
        return functional.normalize(_mean_of_frames(frames, clips), dim=-1)

    def encode_frames(self, clips: Sequence[Clip], compute: Compute, prompts: Tensor | None = None) -> Tensor:
        """Return raw features [clips, frames, width]. Among videos, a still image repeats its one frame."""
        lengths = [len(clip) for clip in clips]
        by_clip = self._all_frames(clips, compute, prompts).split(lengths)
        return torch.stack([frames.expand(max(lengths), -1) for frames in by_clip])

    def patch_tokens(self, clips: Sequence[Clip], compute: Compute) -> Tensor:
        """Return the unprompted last block's output: [clips, tokens, width]."""
        assert self.blocks
        outputs: list[Tensor] = []
        with self.blocks.layers[-1].register_forward_hook(lambda _, __, output: outputs.append(output.float())):
            self.encode(clips, compute)
        return _mean_of_frames(torch.cat(outputs), clips)

    def _all_frames(self, clips: Sequence[Clip], compute: Compute, prompts: Tensor | None) -> Tensor:
        """As in the text tower, all chunks but the last are computed again during the backward pass."""
        *earlier, last = self._chunks(clips, compute)
        run = partial(self._features, compute=compute)
        again = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
        return torch.cat([*(again(chunk, prompts) for chunk in earlier), run(last, prompts)])

    def _chunks(self, clips: Sequence[Clip], compute: Compute) -> tuple[Tensor, ...]:
        self.module.to(compute.device)
        frames = torch.from_numpy(np.concatenate(clips)).to(compute.device, non_blocking=True)
        blocks = self.blocks
        size = max(1, tokens_a_chunk(blocks.width, len(blocks.layers)) // blocks.tokens) if blocks else 128
        return tuple(frames.split(size))

    def _features(self, frames: Tensor, prompts: Tensor | None, compute: Compute) -> Tensor:
        pixels = self.preprocess.normalise(frames)
        autocast = torch.autocast(compute.device, compute.dtype, enabled=compute.dtype != torch.float32)
        with self._prompted(prompts), autocast, FrozenProducts():
            features: Tensor = self.module(pixels)
        return features.float()

    @contextmanager
    def _prompted(self, prompts: Tensor | None) -> Iterator[None]:
        """Append the first layer's prompts, overwrite them before each later one, and drop them before pooling."""
        with ExitStack() as hooks:
            if prompts is not None:
                assert self.blocks
                count, layers = prompts.shape[1], self.blocks.layers
                hooks.enter_context(layers[-1].register_forward_hook(lambda _, __, output: output[:, :-count]))
                for depth, vectors in enumerate([self.blocks.entry_norm(prompts[0]), *prompts[1:]]):
                    place = partial(_place, vectors, -count if depth else None)
                    hooks.enter_context(layers[depth].register_forward_pre_hook(place))
            yield


def _place(vectors: Tensor, keep: int | None, _: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    tokens, *rest = arguments
    return torch.cat([tokens[:, :keep], vectors.to(tokens.dtype).expand(len(tokens), -1, -1)], dim=1), *rest


def _mean_of_frames(frames: Tensor, clips: Sequence[Clip]) -> Tensor:
    if len(frames) == len(clips):
        return frames
    return torch.stack([clip.mean(dim=0) for clip in frames.split([len(clip) for clip in clips])])
