"""What prompts need of images: features, each computed once and kept in the cache; pixels; and patch tokens."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import NDArray

from pretune.backbone.compute import Compute
from pretune.backbone.image_tower import Clip
from pretune.backbone.loading import Backbone
from pretune.cache import open_cache
from pretune.data.decoding import decode
from pretune.data.files import is_video
from pretune.data.inspection import DECODING_THREADS, Picture, Progress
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
class Reader:
    """Turns views into a backbone's inputs and outputs."""

    backbone: Backbone
    compute: Compute
    resize: str
    frames: int
    as_published: bool

    def features(self, groups: Sequence[Sequence[View]], progress: Progress) -> list[NDArray[np.float32]]:
        """Return unit features [views, width] for each group, and report how many of the uncached ones are done.

        Groups never share a batch, so that not even the rounding of one split depends on another's images.
        """
        recipe = repr((astuple(self.backbone.image.preprocess.with_resize(self.resize)), self.as_published))
        keyed = [[(self._key(view, recipe), view) for view in group] for group in groups]
        identity, precision = self.backbone.identity, self.compute.precision
        with open_cache(
            f"features-v1-{identity.fingerprint}-{precision}", f"{precision} features from {identity.name}"
        ) as cache:
            known = {key: feature for group in keyed for key, _ in group if (feature := cache.get(key))}
            cached, wanted = len(known), len({key for group in keyed for key, _ in group})
            for group in keyed:
                missing = {key: view for key, view in group if key not in known}
                keys = iter(missing)
                for clips in self.clips([*missing.values()]):
                    progress(len(known) - cached, wanted - cached)
                    features = self.backbone.image.encode(clips, self.compute).cpu().numpy()
                    batch = {next(keys): feature.astype("<f4").tobytes() for feature in features}
                    cache.add(batch.items())
                    known |= batch
            if wanted > cached:
                progress(wanted - cached, wanted - cached)
        width = self.backbone.text.feature_width
        return [
            np.array([np.frombuffer(known[key], "<f4") for key, _ in group], np.float32).reshape(-1, width)
            for group in keyed
        ]

    def clips(self, views: Sequence[View]) -> Iterator[list[Clip]]:
        """Yield the views' pixels, a batch at a time."""
        size = BATCH[self.compute.device]
        with ThreadPoolExecutor(DECODING_THREADS) as pool:
            for first in range(0, len(views), size):
                yield list(pool.map(self._clip, views[first : first + size]))

    def frames_of(self, view: View) -> int:
        return self.frames if is_video(view.picture.example.name) else 1

    def _clip(self, view: View) -> Clip:
        file, preprocess = _unchanged_file(view.picture), self.backbone.image.preprocess.with_resize(self.resize)
        if is_video(view.picture.example.name):
            images = decode_video(file, self.frames)
        else:
            images = [decode(file, as_published=self.as_published)]
        # One seed, so that all of a video's frames are cropped and flipped alike.
        seed = derive_seed(view.picture.digest, view.number)
        # Contiguous, or older NumPy would have Ray copy it to every worker.
        return np.ascontiguousarray([preprocess(image, view.augment, seed) for image in images])

    def _key(self, view: View, recipe: str) -> bytes:
        frames = [self.frames] if is_video(view.picture.example.name) else []
        return hashlib.sha256(repr((view.picture.digest, view.augment, view.number, recipe, *frames)).encode()).digest()


def _unchanged_file(picture: Picture) -> bytes:
    """A file that changed since it was hashed would leave a wrong feature in the cache for good."""
    file = picture.example.read()
    if hashlib.sha256(file).hexdigest() != picture.digest:
        raise InputError(f"{picture.example.location} changed while pretune was reading it. Run the command again.")
    return file
