"""A folder's images are encoded in the background, and offered for labelling in ever larger waves."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from threading import Event, Thread

import numpy as np
import torch
from torch.nn import functional

from pretune.data.dataset import Example
from pretune.data.groups.splitting import Steps, groups_without_labels
from pretune.data.inspection import Picture, faults, inspect, range_of
from pretune.errors import InputError, bullets, cause_of
from pretune.features.needs import Needs
from pretune.features.reader import Reader, View
from pretune.labelling.advice import RANDOM_ONE_IN, Encoded, Rows
from pretune.observer import Observer
from pretune.parts.core.arguments import Pool
from pretune.seeds import derive_seed

_AT_ONCE = 32
# Images that are cached come so fast that a wave should wait for them.
_LEAST_SECONDS = 3
# Frames, and the cosine of their features.
_LONGEST_BURST, _LIKE_FRAMES = 20, 0.95


class _StoppedError(Exception):
    """Nobody waits for the rest."""


class Encoding:
    """The features go into the cache, where a search on these images finds them."""

    def __init__(self, images: Sequence[Example], reader: Reader, *, near_copies: bool) -> None:
        self.images, self.reader, self._near_copies = images, reader, near_copies
        self.latest: Encoded | None = None
        self.done = 0
        self.broken: list[Picture] = []
        self.is_running = False
        self.failure: str | None = None
        self._pictures: dict[int, Picture] = {}
        self._pools: list[Pool] = []
        self._stop = Event()
        self._thread: Thread | None = None

    def run(self, answered: set[int], observer: Observer, *, in_waves: bool = False) -> None:
        """Those that have answers go first, so that no wave offers a near-copy of one."""
        order = sorted(range(len(self.images)), key=lambda image: (image not in answered, self._hash(image)))
        steps, offered, since = self._until_stopped(observer.images), 0, time.monotonic()
        for first in range(0, len(order), _AT_ONCE):
            steps("Encoding images", first, len(order))
            self._encode(order[first : first + _AT_ONCE])
            fresh = self.done - len(answered)
            is_due = fresh > 2 * offered and time.monotonic() - since > _LEAST_SECONDS
            if in_waves and is_due and self._pictures and self.done < len(order):
                self._offer(self._until_stopped(Observer().images))
                offered, since = fresh, time.monotonic()
        steps("Encoding images", len(order), len(order))
        if not self._pictures:
            raise InputError(f"None of the images can be read:{bullets(faults(self.broken), len(self.broken))}")
        if self.broken:
            observer.note(f"Broken images left out: {len(self.broken)}.{bullets(faults(self.broken))}")
        self._offer(steps)

    def start(self, answered: set[int], observer: Observer) -> None:
        def run() -> None:
            try:
                self.run(answered, observer, in_waves=True)
            except _StoppedError:
                pass
            except Exception as error:  # which would otherwise leave the page waiting
                cause = str(error) if isinstance(error, InputError | OSError) else cause_of(error)
                self.failure = f"The encoding has failed. {cause}"
                observer.note(self.failure)
            self.is_running = False

        self.is_running, self._thread = True, Thread(target=run)
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        if self._thread:
            self._thread.join()

    def _until_stopped(self, steps: Steps) -> Callable[[str, int, int], None]:
        def step(doing: str, done: int, total: int) -> None:
            if self._stop.is_set():
                raise _StoppedError
            steps(doing, done, total)

        return step

    def _hash(self, image: int) -> int:
        return derive_seed("labelling", self.images[image].name)

    def _encode(self, images: list[int]) -> None:
        opened = inspect([self.images[image] for image in images], lambda *_: None, must_keep=False)
        sound = {image: picture for image, picture in zip(images, opened, strict=True) if not picture.fault}
        self._measure_range([*sound.values()])
        views = [*map(View, sound.values())]
        [read] = self.reader.read([views], Needs(features=True, further=True), lambda *_: None)
        further = {key: torch.from_numpy(features) for key, features in read.further.items()}
        self._pools.append(Pool(torch.from_numpy(read.features), further))
        self._pictures |= sound
        self.broken += [picture for picture in opened if picture.fault]
        self.done += len(images)

    def _measure_range(self, pictures: list[Picture]) -> None:
        """The first images of more than 8 bits decide for all."""
        rules = self.reader.pixels
        deep = [picture for picture in pictures if rules.scaled([picture.extent])]
        if deep and not rules.pixel_range:
            is_real = any(picture.extent and picture.extent.is_real for picture in deep)
            scale = range_of([picture.usual_range for picture in deep if picture.usual_range], is_real=is_real)
            self.reader = replace(self.reader, pixels=replace(rules, pixel_range=scale))

    def _offer(self, steps: Steps) -> None:
        numbers = np.array([*self._pictures])
        hashes = np.array([*map(self._hash, numbers)])
        order = hashes.argsort(kind="stable")
        pictures = [self._pictures[image] for image in numbers[order]]
        groups = groups_without_labels(pictures, steps, near_copies=self._near_copies)
        _, firsts, places = np.unique(groups, return_index=True, return_inverse=True)
        self._pools = [Pool.of_all(self._pools)]
        is_drawn = hashes[order] % RANDOM_ONE_IN == 0
        pool = self._pools[0].take(order)
        self.latest = Encoded(numbers[order], pool, with_videos_cut(firsts[places], pool), is_drawn)


def with_videos_cut(groups: Rows, pool: Pool) -> Rows:
    """All of a video's frames form one group, though what it shows may change. Keep only like frames together."""
    cut = groups.copy()
    for group in np.flatnonzero(np.bincount(groups) > _LONGEST_BURST):
        rows = np.flatnonzero(groups == group)
        features = functional.normalize(pool.take(rows).joined())
        while len(rows):
            is_like = (features @ features[0] >= _LIKE_FRAMES).numpy()
            cut[rows[is_like]] = rows[0]
            rows, features = rows[~is_like], features[~is_like]
    return cut
