"""The image tower, and how a picture becomes its pixels.

Frozen or with prompts, it is the source library's own module. With changed weights, it is a plain Vision Transformer in
pretune's own layers. That counts images by `shape[0]`, since `len` would fix their number in an ONNX export.
"""

import math
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pretune.backbone.compute import CPU, Compute, FrozenProducts, tokens_a_chunk, tokens_without_gradients
from pretune.backbone.packing import Attention
from pretune.backbone.transformer import UNCHANGED, Anatomy, Changes, Transformer

_SMALLEST_CROP = {"reference": 0.08, "mild": 0.5}  # as a share of the area
_LIGHT_ZOOM = 0.85

_EVERY_TOKEN = Attention(groups=1)

Clip = NDArray[Any]
"""An image or a video as pixels, [frames, 3, height, width], or as a hidden state, [frames, tokens, width]."""


@dataclass(frozen=True)
class Preprocess:
    """How pictures are sized and normalised for one image tower."""

    size: tuple[int, int]
    """Width and height."""
    fit: str
    """`crop` fills the frame and cuts off the rest, `squash` ignores the proportions, `pad` adds black margins."""
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def with_resize(self, resize: str) -> Self:
        return replace(self, fit="pad") if resize == "pad" else self

    def __call__(self, image: Image.Image, augment: str = "none", seed: int = 0) -> NDArray[np.uint8]:
        """Return [3, height, width] for an RGB picture."""
        generator = random.Random(seed)
        if augment in _SMALLEST_CROP:
            image = self._squash(image.crop(_reference_box(*image.size, generator, _SMALLEST_CROP[augment])))
        elif augment == "light":
            # Under `pad` nothing may be cut off, so the view zooms out instead of in.
            image = self._fit(image.crop(_light_box(*image.size, generator, outward=self.fit == "pad")))
        else:
            image = self._fit(image)
        if augment != "none" and generator.random() < 0.5:
            image = ImageOps.mirror(image)
        return np.asarray(image).transpose(2, 0, 1)

    def normalise(self, pixels: Tensor) -> Tensor:
        # Not torchvision's, which waits for the GPU to check the spreads.
        mean, std = torch.tensor([self.mean, self.std]).to(pixels.device, non_blocking=True)[..., None, None]
        return (pixels.contiguous() / 255).sub(mean).div(std)

    @property
    def _resampling(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def _squash(self, image: Image.Image) -> Image.Image:
        return image.resize(self.size, self._resampling)

    def _fit(self, image: Image.Image) -> Image.Image:
        """It rounds as torchvision does, which takes seconds to import."""
        width, height = self.size
        if self.fit == "crop":
            across, down = (int(max(self.size) * side / min(image.size)) for side in image.size)
            left, top = round((across - width) / 2), round((down - height) / 2)
        elif self.fit == "pad":
            # Shrunk before it is padded: a panorama's square would not fit in memory.
            scale = min(width / image.width, height / image.height)
            across, down = (max(1, round(scale * side)) for side in image.size)
            left, top = -((width - across) // 2), -((height - down) // 2)
        else:
            return self._squash(image)
        return image.resize((across, down), self._resampling).crop((left, top, left + width, top + height))


def _reference_box(width: int, height: int, generator: random.Random, smallest: float) -> tuple[int, int, int, int]:
    """The random resized crop: 8% to 100% of the area, in proportions from 3:4 to 4:3.

    torchvision's own draws from torch's global generator, which the threads that decode images would share.
    """
    for _ in range(10):
        area = width * height * generator.uniform(smallest, 1)
        ratio = math.exp(generator.uniform(math.log(3 / 4), math.log(4 / 3)))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = generator.randint(0, width - across), generator.randint(0, height - down)
            return left, top, left + across, top + down
    across, down = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def _light_box(width: int, height: int, generator: random.Random, *, outward: bool) -> tuple[int, int, int, int]:
    zoom = generator.uniform(_LIGHT_ZOOM, 1) ** (-1 if outward else 1)
    across, down = round(width * zoom), round(height * zoom)
    left, top = round(generator.random() * (width - across)), round(generator.random() * (height - down))
    return left, top, left + across, top + down


@dataclass(frozen=True, kw_only=True)
class VisionTransformer(Transformer):
    """Its weights also have the convolution `patches` and, where the model does, `class` and `entry_norm`."""

    pool: nn.Module | None
    """The library's attention pooling of all the tokens, as in SigLIP. Without it, the class token is read."""

    def to(self, compute: Compute) -> Self:
        if self.pool:
            self.pool.to(compute.device)
        return super().to(compute)

    def embed(self, pixels: Tensor) -> Tensor:
        """Return the tokens of normalised pixels, before the entry norm."""
        kernel = self.weights["patches.weight"]
        x = functional.conv2d(pixels, kernel, self.weights.get("patches.bias"), kernel.shape[2:]).flatten(2).mT
        if "class" in self.weights:
            x = torch.cat([self.weights["class"].expand(x.shape[0], 1, -1), x], dim=1)
        return x + self.weights["positions"]

    def encode(self, x: Tensor, start: int, changes: Changes, prompts: Tensor | None = None) -> Tensor:
        """Take the tokens that enter layer `start` to raw features [images, readings, feature width].

        There is a second reading if the changes have a `token_head`. `prompts` are those of `ImageTower`.
        """
        changes, inserted = self._ready(changes), changes.inserted
        own_tokens = x.shape[1]
        for layer in range(start, self.layers):
            if prompts is not None and layer < len(prompts):
                before = inserted if layer > changes.first else 0
                x = torch.cat([x[:, : before + own_tokens], prompts[layer].expand(x.shape[0], -1, -1)], dim=1)
            if layer == 0 and "entry_norm.weight" in self.weights:
                x = self._norm("entry_norm", x, changes)
            if changes.tokens is not None and layer >= changes.first:
                rest = x if layer == changes.first else x[:, inserted:]
                x = torch.cat([changes.tokens[layer - changes.first].expand(x.shape[0], -1, -1), rest], dim=1)
            read = None
            if layer == self.layers - 1:
                read = torch.arange(inserted + (own_tokens if self.pool else 1), device=x.device)
            x = self._layer(layer, x, _EVERY_TOKEN, changes, read)

        x = self._norm("norm", x, changes)
        readings = [self._projected(self._pooled(x[:, inserted:]), changes)]
        if changes.token_head is not None:
            readings.append(x[:, :inserted].mean(dim=1) @ changes.token_head.T)
        return torch.stack(readings, dim=1)

    def _pooled(self, x: Tensor) -> Tensor:
        if not self.pool:
            return x[:, 0]
        with FrozenProducts():
            pooled: Tensor = self.pool(x)
        return pooled


@dataclass(frozen=True)
class Blocks:
    """Where prompts enter a Vision Transformer. Each block maps [images, tokens, width] to the same shape."""

    layers: Sequence[nn.Module]
    entry_norm: nn.Module
    """What the tokens pass through between their position embeddings and the first block."""
    width: int
    tokens: int
    anatomy: Callable[[Any], Anatomy]
    """Of the tower's `module`."""


class _DeepEnoughError(Exception):
    """Ends a library's forward pass at the last layer that is wanted."""


@dataclass(frozen=True)
class ImageTower:
    """A frozen encoder from images and videos to features, which takes prompts and changes if it has `blocks`."""

    module: nn.Module
    """From normalised pixels to unnormalised features."""
    preprocess: Preprocess
    blocks: Blocks | None
    """Only a plain Vision Transformer has them."""

    def encode(self, clips: Sequence[Clip], compute: Compute, prompts: Tensor | None = None) -> Tensor:
        """Return unit features [clips, width], given any prompts as [depth, vectors, width]."""
        return unit_means(self.frames(clips, compute, prompts), clips)

    def frames(self, clips: Sequence[Clip], compute: Compute, prompts: Tensor | None = None) -> Tensor:
        """Return the raw features of all the clips' frames: [frames, width]."""
        self.module.to(compute.device)
        return _in_turn(partial(self._features, prompts=prompts, compute=compute), self._chunks(clips, compute))

    def changed_frames(
        self, clips: Sequence[Clip], start: int, compute: Compute, changes: Changes, prompts: Tensor | None = None
    ) -> Tensor:
        """Return [frames, readings, width] for pixels, or for the hidden states that enter layer `start`."""
        transformer = self.transformer(compute)

        def run(chunk: Tensor) -> Tensor:
            tokens = chunk.float() if start else transformer.embed(self.preprocess.normalise(chunk))
            return transformer.encode(tokens, start, changes, prompts).float()

        return _in_turn(run, self._chunks(clips, compute, start), draws=bool(changes.additions))

    def frozen_pass(
        self, clips: Sequence[Clip], compute: Compute, depths: Collection[int], *, to_the_end: bool
    ) -> tuple[Tensor | None, dict[int, Tensor]]:
        """Return the frames' raw features if it goes to the end, and their hidden states after so many layers."""
        if not depths and self.blocks and self.takes_changes:  # pretune's layers spare most of the last one
            with torch.no_grad():
                return self.changed_frames(clips, 0, compute, UNCHANGED)[:, 0], {}
        states: dict[int, list[Tensor]] = {depth: [] for depth in depths}

        def keep(depth: int, _: nn.Module, __: object, output: Tensor) -> None:
            states[depth].append(output.float())
            if depth == max(depths) and not to_the_end:
                raise _DeepEnoughError

        self.module.to(compute.device)
        features = []
        with ExitStack() as hooks:
            for depth in depths:
                assert self.blocks
                hooks.enter_context(self.blocks.layers[depth - 1].register_forward_hook(partial(keep, depth)))
            hooks.enter_context(torch.no_grad())
            for chunk in self._chunks(clips, compute):
                with suppress(_DeepEnoughError):
                    features.append(self._features(chunk, None, compute))
        return torch.cat(features) if features else None, {depth: torch.cat(each) for depth, each in states.items()}

    def transformer(self, compute: Compute) -> VisionTransformer:
        """Return it in pretune's own layers. That holds only if it `takes_changes`."""
        if compute not in self._transformers:
            assert self.blocks
            anatomy = self.blocks.anatomy(self.module.cpu())
            self._transformers[compute] = VisionTransformer(**anatomy.fields(), pool=anatomy.pool).to(compute)
        self.module.to(compute.device)  # whose pooling it shares
        return self._transformers[compute]

    def release(self) -> None:
        """Free any GPU's memory and the copy in pretune's layers. Workers without a GPU can then unpickle it."""
        self.module.cpu()
        self._transformers.clear()

    @cached_property
    def takes_changes(self) -> bool:
        """Whether pretune's layers compute what the library's do. There are too many variants to tell otherwise."""
        width, height = self.preprocess.size
        clips = [np.random.default_rng(0).integers(0, 256, (1, 3, height, width), np.uint8)]
        expected = self.frames(clips, CPU)
        try:
            actual = self.changed_frames(clips, 0, CPU, UNCHANGED)[:, 0]
            return bool((actual - expected).norm() <= 1e-3 * expected.norm())
        except Exception:  # a variant lacks some weight, or has it in another shape
            return False

    @cached_property
    def _transformers(self) -> dict[Compute, VisionTransformer]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def _chunks(self, clips: Sequence[Clip], compute: Compute, start: int = 0) -> tuple[Tensor, ...]:
        frames = torch.from_numpy(np.concatenate(clips)).to(compute.device, non_blocking=True)
        blocks = self.blocks
        if not blocks:
            return tuple(frames.split(128))
        tokens = None if torch.is_grad_enabled() else tokens_without_gradients(blocks.width, compute)
        tokens = tokens or tokens_a_chunk(blocks.width, len(blocks.layers) - start)
        return tuple(frames.split(max(1, tokens // blocks.tokens)))

    def _features(self, frames: Tensor, prompts: Tensor | None, compute: Compute) -> Tensor:
        pixels = self.preprocess.normalise(frames)
        autocast = torch.autocast(compute.device, compute.dtype, enabled=compute.dtype != torch.float32)
        with self.prompted(prompts), autocast, FrozenProducts():
            features: Tensor = self.module(pixels)
        return features.float()

    @contextmanager
    def prompted(self, prompts: Tensor | None) -> Iterator[None]:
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
    return torch.cat([tokens[:, :keep], vectors.to(tokens.dtype).expand(tokens.shape[0], -1, -1)], dim=1), *rest


def _in_turn(run: Callable[[Tensor], Tensor], chunks: Sequence[Tensor], *, draws: bool = False) -> Tensor:
    """As in the text tower, all chunks but the last are computed again during the backward pass."""
    *earlier, last = chunks
    again = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=draws) if torch.is_grad_enabled() else run
    return torch.cat([*map(again, earlier), run(last)])


def unit_means(frames: Tensor, clips: Sequence[Clip]) -> Tensor:
    """As in ViFi-CLIP, frames are encoded apart and then averaged."""
    return functional.normalize(mean_of_frames(frames, clips), dim=-1)


def mean_of_frames(frames: Tensor, clips: Sequence[Clip]) -> Tensor:
    if len(frames) == len(clips):
        return frames
    return torch.stack([clip.mean(dim=0) for clip in frames.split([len(clip) for clip in clips])])


def by_clip(frames: Tensor, clips: Sequence[Clip]) -> Tensor:
    """Return [clips, frames, width]. Among videos, a still image repeats its one frame."""
    lengths = [len(clip) for clip in clips]
    return torch.stack([own.expand(max(lengths), -1) for own in frames.split(lengths)])
