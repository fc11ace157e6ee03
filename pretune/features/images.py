"""Images in the forms that prompts take them in.

Pixels and hidden states are too large for memory, so each is a file in the cache that is mapped when it is read. All
the trials on a machine then share one copy in the system's page cache, and the system drops what does not fit.
"""

import math
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from pretune.backbone.compute import Compute
from pretune.backbone.image_tower import Clip, ImageTower, by_clip, mean_of_frames, unit_means
from pretune.backbone.loading import ImageEncoder
from pretune.cache import cache_folder, label_folder
from pretune.errors import InputError
from pretune.features.needs import Form, Further, Needs
from pretune.paths import write_atomically

_USABLE_SHARE = 0.9  # of the free space


@dataclass(frozen=True)
class Folder:
    """The arrays of one form. As with `open_cache`, its name carries a version."""

    name: str
    holds: str
    dtype: str


@dataclass(frozen=True)
class StoredArray:
    """One view in one form. It means the same on any machine, and lies in that machine's cache."""

    folder: Folder
    key: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.folder.dtype).itemsize

    def path_in(self, cache: Path) -> Path:
        return cache / self.folder.name / self.key

    def is_in(self, cache: Path) -> bool:
        path = self.path_in(cache)
        return path.is_file() and path.stat().st_size == self.bytes

    def write(self, array: NDArray[Any]) -> None:
        assert (array.shape, array.dtype.name) == (self.shape, self.folder.dtype)
        try:
            label_folder(self.folder.name, self.folder.holds)
            write_atomically(self.path_in(cache_folder()), array.tobytes())
        except OSError as error:
            raise InputError(
                f"The cache {cache_folder()} cannot be written: {error.strerror}. "
                "Set PRETUNE_CACHE to a folder that is writable and has room."
            ) from error

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        path = self.path_in(cache_folder())
        try:
            return np.asarray(np.memmap(path, self.folder.dtype, "r", shape=self.shape), dtype, copy=copy)
        except (FileNotFoundError, ValueError) as error:
            raise OSError(f"{path} left the cache while it was in use. Run the command again.") from error


def missing(arrays: Collection[StoredArray]) -> list[StoredArray]:
    cache = cache_folder()
    return [array for array in dict.fromkeys(arrays) if not array.is_in(cache)]


def check_room(arrays: Collection[StoredArray]) -> str | None:
    """Refuse unless this machine's cache can take those that it lacks. Return what they need, if anything."""
    needed, cache = sum(array.bytes for array in missing(arrays)), cache_folder()
    if not needed:
        return None
    free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
    statement = f"Pixels and hidden states need {_size(needed)} in {cache}, which has {_size(free)} free."
    if needed > _USABLE_SHARE * free:
        raise InputError(
            f"{statement} They may take {_USABLE_SHARE:.0%} of that. Set PRETUNE_CACHE to a larger disk, or run "
            "pretune cache --clear. Or lower views, shots, val_shots, test_shots or frames, or list fewer tuning_from."
        )
    return statement


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{math.ceil(count / 1e6)} MB"


Large = Sequence[NDArray[Any] | StoredArray]
"""An array for each image. `np.asarray` maps one that is on disk."""


@dataclass(frozen=True)
class ImageTowers:
    """All that encodes an image. Each tower gets the backbone's pixels, so a file is decoded and cropped once."""

    backbone: ImageTower
    further: Mapping[str, ImageTower] = field(default_factory=dict)

    @classmethod
    def of(cls, backbone: ImageEncoder, further: Mapping[str, ImageEncoder]) -> Self:
        return cls(backbone.tower, {key: each.tower for key, each in further.items()})

    def encoded(self, clips: list[Clip], forms: Collection[Form], compute: Compute) -> dict[Form, Any]:
        """Return each form's arrays."""
        arrays: dict[Form, Any] = {"pixels": clips} if "pixels" in forms else {}
        for form in (form for form in forms if isinstance(form, Further)):
            arrays[form] = unit_means(self.further[form.key].frozen_frames(clips, compute), clips).cpu().numpy()
        return arrays | self._of_backbone(clips, forms, compute)

    def release(self) -> None:
        for tower in (self.backbone, *self.further.values()):
            tower.release()

    def _of_backbone(self, clips: list[Clip], forms: Collection[Form], compute: Compute) -> dict[Form, Any]:
        """Its pass goes no deeper than they need."""
        depths: dict[Form, int] = {form: form for form in forms if isinstance(form, int)}
        if "patches" in forms:
            assert self.backbone.blocks
            depths["patches"] = len(self.backbone.blocks.layers)
        pools = {form: pool for form, pool in (("features", unit_means), ("frames", by_clip)) if form in forms}
        frames, states = self.backbone.frozen_pass(clips, compute, {*depths.values()}, to_the_end=bool(pools))
        arrays: dict[Form, Any] = {}
        if frames is not None:
            arrays |= {form: pool(frames, clips).cpu().numpy() for form, pool in pools.items()}
        for form, depth in depths.items():
            if form == "patches":
                arrays[form] = [*mean_of_frames(states[depth], clips).half().cpu().numpy()]
            else:
                by_image = states[depth].cpu().split([len(clip) for clip in clips])
                arrays[form] = [each.numpy().astype(hidden_type(compute)) for each in by_image]
        return arrays


@dataclass(frozen=True)
class Images:
    """The small forms are NumPy arrays, which Ray shares between workers without copying."""

    features: NDArray[np.float32] | None = None
    """The frozen tower's unit features: [images, width]."""
    pixels: Large | None = None
    patches: Large | None = None
    """The frozen tower's last tokens: for each image, [tokens, width]."""
    frames: NDArray[np.float32] | None = None
    """The frozen tower's raw feature of each frame: [images, frames, width]."""
    hidden: Mapping[int, Large] = field(default_factory=dict)
    """By the number of layers passed, the frozen tower's tokens: for each image, [frames, tokens, width]."""
    further: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)
    """By key, further encoders' unit features: [images, that encoder's width]."""
    placed: Tensor | None = None
    """In a training batch, the features, already on the device."""

    @classmethod
    def of_forms(cls, forms: Mapping[Form, Any]) -> Self:
        hidden = {form: arrays for form, arrays in forms.items() if isinstance(form, int)}
        further = {form.key: np.asarray(arrays) for form, arrays in forms.items() if isinstance(form, Further)}
        named = {form: arrays for form, arrays in forms.items() if isinstance(form, str)}
        return cls(**named, hidden=hidden, further=further)

    @classmethod
    def of_clips(cls, clips: list[Clip], needs: Needs, towers: ImageTowers, compute: Compute) -> Self:
        """Compute the forms without the cache."""
        further = map(Further, towers.further if needs.further else ())
        return cls.of_forms(towers.encoded(clips, [*needs.forms, *further], compute))

    @property
    def forms(self) -> dict[Form, Any]:
        named = {"features": self.features, "pixels": self.pixels, "patches": self.patches, "frames": self.frames}
        every: list[tuple[Form, Any]] = [*named.items(), *self.hidden.items()]
        every += [(Further(key), features) for key, features in self.further.items()]
        return {form: arrays for form, arrays in every if arrays is not None}

    def __len__(self) -> int:
        return len(next(iter(self.forms.values())))

    def take(self, rows: Sequence[int]) -> Self:
        def taken(arrays: Any) -> Any:
            return arrays[list(rows)] if isinstance(arrays, np.ndarray) else [arrays[row] for row in rows]

        return self.of_forms({form: taken(arrays) for form, arrays in self.forms.items()})

    def batches(self, size: int, device: str) -> Iterator[Self]:
        """The features of all go to the device in one transfer."""
        placed = None if self.features is None else torch.tensor(self.features, device=device)
        for first in range(0, len(self), size):
            batch = self.take(range(first, first + size))
            yield replace(batch, placed=None if placed is None else placed[first : first + size])

    def joined(self, other: Self) -> Self:
        def both(first: Any, second: Any) -> Any:
            return np.vstack([first, second]) if isinstance(first, np.ndarray) else [*first, *second]

        return self.of_forms({form: both(arrays, other.forms[form]) for form, arrays in self.forms.items()})

    def stored_arrays(self) -> Iterator[StoredArray]:
        lists = (arrays for arrays in self.forms.values() if isinstance(arrays, list))
        return (array for arrays in lists for array in arrays if isinstance(array, StoredArray))


def hidden_type(compute: Compute) -> str:
    """Under a lower precision the next product would round a hidden state anyway, so half the space will do."""
    return "float32" if compute.dtype == torch.float32 else "float16"
