"""The image tower, and how a picture becomes its pixels.

Frozen or with prompts, it is the source library's own module. With changed weights, it is a plain Vision Transformer in
pretune's own layers.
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
from pretune.backbone.int8 import Int8Transformer, int8_works
from pretune.backbone.names import INT8
from pretune.backbone.transformer import UNCHANGED, Anatomy, Changes
from pretune.backbone.vision_transformer import VisionTransformer

_SMALLEST_CROP = {"reference": 0.08, "mild": 0.5}  # as a share of the area
_LIGHT_ZOOM = 0.85
# A narrower tower spends its time outside the products. One that int8 turns further than this is not trusted to it.
_INT8_WIDTH, _INT8_COSINE = 192, 0.98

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
        """A further encoder gets the backbone's pixels, which may have another size than its own."""
        if pixels.shape[-2:] != self.size[::-1]:
            pixels = functional.interpolate(pixels.float(), self.size[::-1], mode="bicubic")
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

    def frozen_frames(self, clips: Sequence[Clip], compute: Compute) -> Tensor:
        """Return the frames' raw features in the precision for images. pretune's layers spare most of the last one."""
        with torch.no_grad():
            if not (self.blocks and self.takes_changes):
                return self.frames(clips, compute.for_images)
            layers, chunks = self.layers_for(compute), self._chunks(clips, compute.for_own_layers)
            return torch.cat([layers.features(self.preprocess.normalise(each)) for each in chunks]).to(compute.device)

    def frozen_pass(
        self, clips: Sequence[Clip], compute: Compute, depths: Collection[int], *, to_the_end: bool
    ) -> tuple[Tensor | None, dict[int, Tensor]]:
        """Return the frames' raw features if it goes to the end, and their hidden states after so many layers.

        Training goes on from those states, so they have its precision. Features in another take a pass of their own.
        """
        if not depths:
            return self.frozen_frames(clips, compute) if to_the_end else None, {}
        assert self.blocks
        states: dict[int, list[Tensor]] = {depth: [] for depth in depths}
        goes_on = to_the_end and self.precision_under(compute) == compute.precision

        def keep(depth: int, _: nn.Module, __: object, output: Tensor) -> None:
            states[depth].append(output.float())
            if depth == max(depths) and not goes_on:
                raise _DeepEnoughError

        self.module.to(compute.device)
        features = []
        with ExitStack() as hooks:
            for depth in depths:
                hooks.enter_context(self.blocks.layers[depth - 1].register_forward_hook(partial(keep, depth)))
            hooks.enter_context(torch.no_grad())
            for chunk in self._chunks(clips, compute):
                with suppress(_DeepEnoughError):
                    features.append(self._features(chunk, None, compute))
        if to_the_end and not goes_on:
            features = [self.frozen_frames(clips, compute)]
        return torch.cat(features) if features else None, {depth: torch.cat(each) for depth, each in states.items()}

    def precision_under(self, compute: Compute) -> str:
        """Return that in which `frozen_frames` computes."""
        return INT8 if compute.image_precision == INT8 and self.takes_int8 else compute.for_images.precision

    def layers_for(self, compute: Compute) -> VisionTransformer:
        """Return those that `frozen_frames` runs."""
        if self.precision_under(compute) != INT8:
            return self.transformer(compute.for_own_layers)
        return self._in_int8(compute.device)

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
    def takes_int8(self) -> bool:
        """Whether it keeps the feature of a picture with detail at every scale, as a photo has."""
        if not (self.blocks and self.takes_changes):
            return False
        generator, size = torch.Generator().manual_seed(0), self.preprocess.size[::-1]
        patterns = (torch.randn(1, 3, side, side, generator=generator) for side in (3, 9, 27, 81))
        pixels = sum(functional.interpolate(each, size, mode="bicubic") for each in patterns) / torch.tensor(2)
        with torch.no_grad():
            exact, rounded = (layers.features(pixels) for layers in (self.transformer(CPU), self._in_int8("cpu")))
        return bool(functional.cosine_similarity(exact, rounded) >= _INT8_COSINE)

    @property
    def is_faster_in_int8(self) -> bool:
        return self.blocks is not None and self.blocks.width >= _INT8_WIDTH and int8_works() and self.takes_int8

    def _in_int8(self, device: str) -> VisionTransformer:
        compute = Compute(device, image_precision=INT8)
        if compute not in self._transformers:
            self._transformers[compute] = Int8Transformer.of(self.transformer(CPU)).to(compute)
        return self._transformers[compute]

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
        tokens = tokens or tokens_a_chunk(blocks.width, len(blocks.layers) - start, compute)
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
