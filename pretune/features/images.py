"""Images in the forms that prompts take them in."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pretune.backbone.compute import Compute
from pretune.backbone.image_tower import Clip, ImageTower
from pretune.data.inspection import Progress
from pretune.features.needs import Needs
from pretune.features.reader import Reader, View


@dataclass(frozen=True)
class Images:
    """NumPy arrays, which Ray shares between workers without copying."""

    features: NDArray[np.float32] | None = None
    """The frozen tower's unit features: [images, width]."""
    pixels: Sequence[Clip] | None = None
    patches: Sequence[NDArray[np.float16]] | None = None
    """The frozen tower's last tokens: for each image, [tokens, width]."""
    frames: NDArray[np.float32] | None = None
    """The frozen tower's raw feature of each frame: [images, frames, width]."""
    placed: Tensor | None = None
    """In a training batch, the features, already on the device."""

    def __len__(self) -> int:
        return next(len(form) for form in (self.features, self.pixels, self.patches, self.frames) if form is not None)

    def take(self, rows: Sequence[int]) -> Self:
        return type(self)(
            None if self.features is None else self.features[list(rows)],
            None if self.pixels is None else [self.pixels[row] for row in rows],
            None if self.patches is None else [self.patches[row] for row in rows],
            None if self.frames is None else self.frames[list(rows)],
        )

    def batches(self, size: int, device: str) -> Iterator[Self]:
        """The features of all go to the device in one transfer."""
        placed = None if self.features is None else torch.tensor(self.features, device=device)
        for first in range(0, len(self), size):
            batch = self.take(range(first, first + size))
            yield replace(batch, placed=None if placed is None else placed[first : first + size])

    def joined(self, other: Self) -> Self:
        return type(self)(
            None if self.features is None or other.features is None else np.vstack([self.features, other.features]),
            None if self.pixels is None else [*self.pixels, *(other.pixels or ())],
            None if self.patches is None else [*self.patches, *(other.patches or ())],
            None if self.frames is None or other.frames is None else np.vstack([self.frames, other.frames]),
        )

    @classmethod
    def of_clips(cls, clips: list[Clip], forms: Needs, tower: ImageTower, compute: Compute) -> Self:
        """Compute the forms without the cache."""
        return cls(
            tower.encode(clips, compute).cpu().numpy() if forms.features else None,
            clips if forms.pixels else None,
            [*tower.patch_tokens(clips, compute).half().cpu().numpy()] if forms.patches else None,
            tower.encode_frames(clips, compute).cpu().numpy() if forms.frames else None,
        )


def read_images(
    reader: Reader, groups: Sequence[Sequence[View]], forms: Needs, progress: Callable[[str, int, int], None]
) -> list[Images]:
    """Features come through the cache. Pixels and patch tokens are too large for it, and stay in memory."""
    cached = _read_cached(reader, groups, forms, lambda done, total: progress("Encoding images", done, total))
    if not (forms.pixels or forms.patches):
        return cached

    doing = "Encoding patches" if forms.patches else "Decoding images"
    uncached, done, total = replace(forms, features=False, frames=False), 0, sum(map(len, groups))
    result = []
    for group, encoded in zip(groups, cached, strict=True):
        pixels: list[Clip] = []
        patches: list[NDArray[np.float16]] = []
        for clips in reader.clips(group):
            progress(doing, done, total)
            batch = Images.of_clips(clips, uncached, reader.backbone.image, reader.compute)
            pixels += batch.pixels or []
            patches += batch.patches or []
            done += len(clips)
        result.append(
            replace(encoded, pixels=pixels if forms.pixels else None, patches=patches if forms.patches else None)
        )
    progress(doing, total, total)
    return result


def _read_cached(reader: Reader, groups: Sequence[Sequence[View]], forms: Needs, progress: Progress) -> list[Images]:
    """An image's feature follows from its frames', so no image passes the tower twice."""
    if forms.frames:
        by_group = reader.features(groups, progress, each_frame=True)
        means = (functional.normalize(torch.from_numpy(frames).mean(dim=1), dim=-1) for frames in by_group)
        return [Images(mean.numpy(), frames=frames) for mean, frames in zip(means, by_group, strict=True)]
    if forms.features:
        return [*map(Images, reader.features(groups, progress))]
    return [Images() for _ in groups]


def bytes_needed(reader: Reader, views: Sequence[View], forms: Needs) -> int:
    tower = reader.backbone.image
    width, height = tower.preprocess.size
    pixels = 3 * width * height * sum(map(reader.frames_of, views)) if forms.pixels else 0
    return pixels + (2 * tower.blocks.tokens * tower.blocks.width * len(views) if tower.blocks and forms.patches else 0)
