"""What prompts need of images: features, each computed once and kept in the cache; pixels; and patch tokens."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pretune.backbone.compute import Compute
from pretune.backbone.image_tower import Clip, ImageTower
from pretune.backbone.loading import Backbone
from pretune.backbone.preprocess import Preprocess
from pretune.cache import open_cache
from pretune.data.decoding import decode
from pretune.data.files import is_video
from pretune.data.inspection import DECODING_THREADS, Picture, Progress
from pretune.data.pixel_range import EACH, PixelScale
from pretune.data.video import decode_video
from pretune.errors import InputError
from pretune.seeds import derive_seed

BATCH = {"cpu": 8, "cuda": 128}


@dataclass(frozen=True)
class View:
    """One way of seeing one image or video."""

    picture: Picture
    augment: str = "none"
    number: int = 0


@dataclass(frozen=True)
class Framing:
    """How a view becomes pixels, and those become what the cache keeps."""

    preprocess: Preprocess
    frames: int
    as_published: bool
    pixel_range: PixelScale = None
    each_frame: bool = False

    def encode(self, clips: list[Clip], tower: ImageTower, compute: Compute) -> NDArray[np.float32]:
        if self.each_frame:
            return tower.encode_frames(clips, compute).expand(-1, self.frames, -1).cpu().numpy()
        return tower.encode(clips, compute).cpu().numpy()

    def clip(self, view: View) -> Clip:
        file = _unchanged_file(view.picture)
        if is_video(view.picture.example.name):
            images = decode_video(file, self.frames)
        else:
            images = [decode(file, self.pixel_range, as_published=self.as_published)]
        # One seed, so that all of a video's frames are cropped and flipped alike.
        seed = derive_seed(view.picture.digest, view.number)
        # Contiguous, or older NumPy would have Ray copy it to every worker.
        return np.ascontiguousarray([self.preprocess(image, view.augment, seed) for image in images])


class Extractors(Protocol):
    """Copies of the image tower on other machines."""

    @property
    def compute(self) -> Compute: ...

    def encode(self, framing: Framing, batches: Sequence[list[View]]) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """Yield each batch's place and its features, in any order."""


@dataclass(frozen=True)
class Reader:
    """Turns views into a backbone's inputs and outputs."""

    backbone: Backbone
    compute: Compute
    resize: str
    frames: int
    as_published: bool
    pixel_range: PixelScale = None
    extractors: Extractors | None = None

    def features(
        self, groups: Sequence[Sequence[View]], progress: Progress, *, each_frame: bool = False
    ) -> list[NDArray[np.float32]]:
        """Return unit features [views, width] for each group, and report how many of the uncached ones are done.

        With `each_frame` they are raw, and [views, frames, width].
        Groups never share a batch, so that not even the rounding of one split depends on another's images.
        """
        framing = replace(self._framing, each_frame=each_frame)
        recipe = repr((astuple(framing.preprocess), self.as_published))
        if each_frame:
            recipe += f" each of {self.frames} frames"
        keyed = [[(self._key(view, recipe), view) for view in group] for group in groups]
        compute, encode = (
            (self.extractors.compute, self.extractors.encode) if self.extractors else (self.compute, self._encode)
        )
        identity, precision = self.backbone.identity, compute.precision
        with open_cache(
            f"features-v1-{identity.fingerprint}-{precision}", f"{precision} features from {identity.name}"
        ) as cache:
            known = {key: feature for group in keyed for key, _ in group if (feature := cache.get(key))}
            cached, wanted = len(known), len({key for group in keyed for key, _ in group})
            batches = [*_batches(keyed, known, BATCH[compute.device])]
            if batches:
                progress(0, wanted - cached)
            for at, features in encode(framing, [[*batch.values()] for batch in batches]):
                new = {key: feature.astype("<f4").tobytes() for key, feature in zip(batches[at], features, strict=True)}
                cache.add(new.items())
                known |= new
                progress(len(known) - cached, wanted - cached)
        width = self.backbone.text.feature_width
        shape = (self.frames, width) if each_frame else (width,)
        return [
            np.array([np.frombuffer(known[key], "<f4") for key, _ in group], np.float32).reshape(-1, *shape)
            for group in keyed
        ]

    def clips(self, views: Sequence[View]) -> Iterator[list[Clip]]:
        """Yield the views' pixels, a batch at a time."""
        size = BATCH[self.compute.device]
        with ThreadPoolExecutor(DECODING_THREADS) as pool:
            for first in range(0, len(views), size):
                yield list(pool.map(self._framing.clip, views[first : first + size]))

    def frames_of(self, view: View) -> int:
        return self.frames if is_video(view.picture.example.name) else 1

    @property
    def _framing(self) -> Framing:
        preprocess = self.backbone.image.preprocess.with_resize(self.resize)
        return Framing(preprocess, self.frames, self.as_published, self.pixel_range)

    def _encode(self, framing: Framing, batches: Sequence[list[View]]) -> Iterator[tuple[int, NDArray[np.float32]]]:
        with ThreadPoolExecutor(DECODING_THREADS) as pool:
            for at, views in enumerate(batches):
                yield at, framing.encode([*pool.map(framing.clip, views)], self.backbone.image, self.compute)

    def _key(self, view: View, recipe: str) -> bytes:
        picture = view.picture
        parts: list[object] = [picture.digest, view.augment, view.number, recipe]
        if is_video(picture.example.name):
            parts.append(self.frames)
        if picture.extent and self.pixel_range != EACH:
            parts += map(float, picture.extent.range_under(self.pixel_range))
        return hashlib.sha256(repr(tuple(parts)).encode()).digest()


def _batches(groups: list[list[tuple[bytes, View]]], known: Iterable[bytes], size: int) -> Iterator[dict[bytes, View]]:
    seen = set(known)
    for group in groups:
        missing = [*{key: view for key, view in group if key not in seen}.items()]
        seen.update(key for key, _ in missing)
        yield from (dict(missing[first : first + size]) for first in range(0, len(missing), size))


def _unchanged_file(picture: Picture) -> bytes:
    """A file that changed since it was hashed would leave a wrong feature in the cache for good."""
    file = picture.example.read()
    if hashlib.sha256(file).hexdigest() != picture.digest:
        raise InputError(f"{picture.example.location} changed while pretune was reading it. Run the command again.")
    return file
