"""From a way of seeing an image to the forms that prompts need. Each is computed once, and then cached."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import astuple, dataclass, field
from functools import cached_property, partial
from itertools import islice
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from pretune.backbone.compute import Compute
from pretune.backbone.image_tower import Clip, Preprocess
from pretune.backbone.loading import ImageEncoder
from pretune.cache import Cache, cache_folder, open_cache
from pretune.data.decoding import decode
from pretune.data.files import is_video
from pretune.data.inspection import DECODING_THREADS, Picture, Progress, decode_video
from pretune.data.pixel_range import EACH, USUAL_RULES, PixelRules
from pretune.errors import InputError, UnusableImageError
from pretune.features.images import Folder, Images, ImageTowers, StoredArray, hidden_type
from pretune.features.needs import Form, Further, Needs
from pretune.seeds import derive_seed

_GO_ON = (
    "Restore it, and run the command again. To use the data as it now is, run it again with a new --out, if it has one."
)

_LARGEST, _ROUNDING = 1e6, 0.01


@dataclass(frozen=True)
class View:
    """One way of seeing one image or video."""

    picture: Picture
    augment: str = "none"
    number: int = 0


@dataclass(frozen=True)
class ViewTransform:
    """How a view becomes pixels."""

    preprocess: Preprocess
    frames: int
    as_published: bool
    pixels: PixelRules = USUAL_RULES

    def clip(self, view: View) -> Clip:
        file = unchanged_file(view.picture)
        try:
            if is_video(view.picture.example.name):
                images = decode_video(file, self.frames)
            else:
                images = [decode(file, self.pixels, as_published=self.as_published)]
        except UnusableImageError as error:  # it was found sound on another machine, or with another decoder
            raise InputError(f"{view.picture.example.location} cannot be used: {error}.") from None
        # One seed, so that all of a video's frames are cropped and flipped alike.
        seed = derive_seed(view.picture.digest, view.number)
        return np.ascontiguousarray([self.preprocess(image, view.augment, seed) for image in images])

    def frames_of(self, view: View) -> int:
        return self.frames if is_video(view.picture.example.name) else 1

    def key(self, view: View, variant: str = "") -> bytes:
        """Return what the cache knows it by: all that decides its pixels."""
        picture = view.picture
        parts: list[object] = [picture.digest, view.augment, view.number, self._recipe + variant]
        if is_video(picture.example.name):
            parts.append(self.frames)
        for extent in self.pixels.scaled([picture.extent]) if self.pixels.pixel_range != EACH else ():
            parts += map(float, extent.range_under(self.pixels.pixel_range))
        if self.pixels.ignores(picture.fourth_band):
            parts.append("three bands")
        if self.pixels.quick_jpeg and not self.as_published:
            parts.append("quick")
        return hashlib.sha256(repr(tuple(parts)).encode()).digest()

    @cached_property
    def _recipe(self) -> str:
        return repr((astuple(self.preprocess), self.as_published))


def unchanged_file(picture: Picture) -> bytes:
    """A file that changed since it was hashed would leave a wrong feature in the cache for good."""
    place = picture.example.location
    try:
        file = picture.example.read()
    except OSError as error:
        raise InputError(
            f"{place} was there at the start, but now cannot be read: {error.strerror}. {_GO_ON}"
        ) from None
    if hashlib.sha256(file).hexdigest() != picture.digest:
        raise InputError(f"{place} changed while pretune was running. {_GO_ON}")
    return file


@dataclass(frozen=True)
class RowStore:
    """Features, as rows of a cache file."""

    cache: Cache
    key: Callable[[View], bytes]
    shape: tuple[int, ...]
    _known: dict[bytes, bytes] = field(default_factory=dict)

    def has(self, view: View) -> bool:
        key = self.key(view)
        if key not in self._known and (row := self.cache.get(key)):
            if self._is_sound(row):
                self._known[key] = row
            else:
                self.cache.discard(key)
        return key in self._known

    def add(self, views: Sequence[View], arrays: Sequence[NDArray[Any]]) -> None:
        """A still image's one frame stands for all."""
        rows = (np.broadcast_to(array, self.shape).astype("<f4").tobytes() for array in arrays)
        new = dict(zip(map(self.key, views), rows, strict=True))
        self.cache.add(new.items())
        self._known.update(new)

    def read(self, views: Sequence[View]) -> NDArray[np.float32]:
        rows = [np.frombuffer(self._known[self.key(view)], "<f4") for view in views]
        return np.array(rows, np.float32).reshape(-1, *self.shape)

    def _is_sound(self, row: bytes) -> bool:
        """An image's feature has unit length. Those of its frames are not scaled."""
        if len(row) != 4 * math.prod(self.shape) or not _is_plausible(values := np.frombuffer(row, "<f4")):
            return False
        return len(self.shape) > 1 or abs(float(np.linalg.norm(values)) - 1) < _ROUNDING


@dataclass(frozen=True)
class FileStore:
    """A large form, as a file for each view."""

    folder: Folder
    key: Callable[[View], bytes]
    shape: Callable[[View], tuple[int, ...]]

    def has(self, view: View) -> bool:
        array = self._array(view)
        return array.is_in(cache_folder()) and (self.folder.dtype == "uint8" or _is_plausible(np.asarray(array)))

    def add(self, views: Sequence[View], arrays: Sequence[NDArray[Any]]) -> None:
        for view, array in zip(views, arrays, strict=True):
            self._array(view).write(array)

    def read(self, views: Sequence[View]) -> list[StoredArray]:
        return [*map(self._array, views)]

    def _array(self, view: View) -> StoredArray:
        return StoredArray(self.folder, self.key(view).hex(), self.shape(view))


def _is_plausible(values: NDArray[Any]) -> bool:
    """Damage tends to leave zeros, or bytes that read as vast numbers or as none. What fails is encoded again."""
    return 0 < float(np.abs(values).max()) < _LARGEST


BATCH = {"cpu": 8, "cuda": 128}
_BATCHES_A_JOB = {"cpu": 1, "cuda": 8}

_Stores = Mapping[Form, RowStore | FileStore]


@dataclass(frozen=True)
class Job:
    """Views to encode together, and the forms that they lack."""

    views: list[View]
    forms: tuple[Form, ...]

    def clips(self, transform: ViewTransform, decoders: Executor) -> Iterator[Clip]:
        """Begin to decode them all."""
        return decoders.map(transform.clip, self.views)

    def encoded(self, clips: Iterator[Clip], towers: ImageTowers, compute: Compute) -> dict[Form, Any]:
        """Return each form's arrays."""
        arrays: dict[Form, list[Any]] = {form: [] for form in self.forms}
        while batch := [*islice(clips, BATCH[compute.device])]:
            for form, some in towers.encoded(batch, self.forms, compute).items():
                arrays[form].extend(some)
        return arrays


class Extractors(Protocol):
    """Copies of the image towers on other machines."""

    @property
    def compute(self) -> Compute: ...

    @property
    def workers(self) -> int:
        """How many jobs they do at once."""

    def encode(self, transform: ViewTransform, jobs: Sequence[Job]) -> Iterator[tuple[int, dict[Form, Any]]]:
        """Yield each job's place and its arrays, in any order."""


@dataclass(frozen=True)
class Reader:
    """Turns views into a frozen encoder's inputs and outputs."""

    encoder: ImageEncoder
    compute: Compute
    resize: str
    frames: int
    as_published: bool
    pixels: PixelRules = USUAL_RULES
    extractors: Extractors | None = None
    must_keep: bool = True
    """Whether a cache that cannot take the features is an error."""
    further: Mapping[str, ImageEncoder] = field(default_factory=dict)
    """By key, those beside it."""

    def read(self, groups: Sequence[Sequence[View]], needs: Needs, progress: Progress) -> list[Images]:
        """Return each group's images, and report how many of the uncached views are done.

        Groups never share a batch, so that not even the rounding of one split depends on another's images.
        """
        with ExitStack() as caches:
            stores: dict[Form, RowStore | FileStore] = {
                **self._row_stores(needs, caches.enter_context(self._cache_of(self.encoder)))
            }
            for key, encoder in self.further.items() if needs.further else ():
                cache = caches.enter_context(self._cache_of(encoder))
                stores[Further(key)] = RowStore(cache, self._transform.key, (encoder.width,))
            stores |= self._file_stores(needs)
            jobs = [*self._jobs(groups, stores)]
            done, total = 0, sum(len(job.views) for job in jobs)
            if jobs:
                progress(done, total)
            for at, arrays in self._extractors.encode(self._transform, jobs):
                for form in jobs[at].forms:
                    stores[form].add(jobs[at].views, arrays[form])
                done += len(jobs[at].views)
                progress(done, total)
        return [_images({form: store.read(group) for form, store in stores.items()}) for group in groups]

    @property
    def towers(self) -> ImageTowers:
        return ImageTowers.of(self.encoder, self.further)

    def stored_arrays(self, views: Sequence[View], needs: Needs) -> list[StoredArray]:
        """Return the files that reading these will leave in the cache."""
        return [array for store in self._file_stores(needs).values() for array in store.read(views)]

    def clips(self, views: Sequence[View]) -> Iterator[list[Clip]]:
        """Yield the views' pixels, a batch at a time and without the cache."""
        size = BATCH[self.compute.device]
        with ThreadPoolExecutor(DECODING_THREADS) as pool:
            for first in range(0, len(views), size):
                yield list(pool.map(self._transform.clip, views[first : first + size]))

    def encode(self, transform: ViewTransform, jobs: Sequence[Job]) -> Iterator[tuple[int, dict[Form, Any]]]:
        """Do in this process what `Extractors` do."""
        with ThreadPoolExecutor(DECODING_THREADS) as pool:
            for at, job in enumerate(jobs):
                yield at, job.encoded(job.clips(transform, pool), self.towers, self.compute)

    @property
    def workers(self) -> int:
        return 1

    @property
    def _extractors(self) -> Extractors:
        return self.extractors or self

    @cached_property
    def _transform(self) -> ViewTransform:
        preprocess = self.encoder.tower.preprocess.with_resize(self.resize)
        return ViewTransform(preprocess, self.frames, self.as_published, self.pixels)

    def _cache_of(self, encoder: ImageEncoder) -> AbstractContextManager[Cache]:
        identity, precision = encoder.identity, encoder.tower.precision_under(self._extractors.compute)
        name, holds = f"features-v1-{identity.fingerprint}-{precision}", f"{precision} features from {identity.name}"
        return open_cache(name, holds, must_keep=self.must_keep)

    def _row_stores(self, needs: Needs, cache: Cache) -> dict[Form, RowStore]:
        """An image's feature follows from its frames', so only one of the two is kept."""
        width, key = self.encoder.width, self._transform.key
        if needs.frames:
            of_frames = partial(key, variant=f" each of {self.frames} frames")
            return {"frames": RowStore(cache, of_frames, (self.frames, width))}
        return {"features": RowStore(cache, key, (width,))} if needs.features else {}

    def _file_stores(self, needs: Needs) -> dict[Form, FileStore]:
        transform, identity, compute = self._transform, self.encoder.identity, self._extractors.compute
        width, height = transform.preprocess.size
        stores: dict[Form, FileStore] = {}
        if needs.pixels:
            folder = Folder("pixels-v1", "decoded pixels", "uint8")
            stores["pixels"] = FileStore(
                folder, transform.key, lambda view: (transform.frames_of(view), 3, height, width)
            )
        if not (blocks := self.encoder.tower.blocks):
            return stores
        name, tokens = f"hidden-v1-{identity.fingerprint}-{compute.precision}", (blocks.tokens, blocks.width)
        if needs.patches:
            folder = Folder(f"{name}-patches", f"patch tokens from {identity.name}", "float16")
            stores["patches"] = FileStore(folder, transform.key, lambda _: tokens)
        for depth in needs.hidden:
            folder = Folder(f"{name}-{depth}", f"states after layer {depth} of {identity.name}", hidden_type(compute))
            stores[depth] = FileStore(folder, transform.key, lambda view: (transform.frames_of(view), *tokens))
        return stores

    def _jobs(self, groups: Sequence[Sequence[View]], stores: _Stores) -> Iterator[Job]:
        seen, device = set[bytes](), self._extractors.compute.device
        most = 1 if any(isinstance(each, FileStore) for each in stores.values()) else _BATCHES_A_JOB[device]
        # Two jobs for each worker, if there are so few batches.
        batches = sum(map(len, groups)) // (2 * BATCH[device] * max(1, self._extractors.workers))
        size = BATCH[device] * min(max(1, batches), most)
        for group in groups:
            by_forms = defaultdict[tuple[Form, ...], list[View]](list)
            for view in group:
                if (key := self._transform.key(view)) not in seen:
                    seen.add(key)
                    by_forms[tuple(form for form, store in stores.items() if not store.has(view))].append(view)
            by_forms.pop((), None)
            for forms, views in by_forms.items():
                yield from (Job(views[first : first + size], forms) for first in range(0, len(views), size))


def _images(forms: dict[Form, Any]) -> Images:
    if "frames" in forms:
        forms["features"] = functional.normalize(torch.from_numpy(forms["frames"]).mean(dim=1), dim=-1).numpy()
    return Images.of_forms(forms)
