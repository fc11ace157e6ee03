"""Views in the forms that prompts need. Each is computed once, and then comes from the cache."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, Protocol

import torch
from torch.nn import functional

from pretune.backbone.compute import Compute
from pretune.backbone.image_tower import Clip, ImageTower
from pretune.backbone.loading import ImageEncoder
from pretune.cache import Cache, open_cache
from pretune.data.inspection import DECODING_THREADS, Progress
from pretune.data.pixel_range import USUAL_RULES, PixelRules
from pretune.features.images import Images, encoded, hidden_type
from pretune.features.needs import Form, Needs
from pretune.features.shelves import FileStore, RowStore
from pretune.features.stored_arrays import Folder, StoredArray
from pretune.features.views import View, ViewTransform

BATCH = {"cpu": 8, "cuda": 128}
_BATCHES_A_JOB = {"cpu": 1, "cuda": 8}

_Stores = Mapping[Form, RowStore | FileStore]


@dataclass(frozen=True)
class Job:
    """Views to encode together, and the forms that they lack."""

    views: list[View]
    forms: tuple[Form, ...]

    def encoded(
        self, transform: ViewTransform, tower: ImageTower, compute: Compute, decoders: Executor
    ) -> dict[Form, Any]:
        """Return each form's arrays. The later batches are decoded while the tower works on the earlier ones."""
        clips = decoders.map(transform.clip, self.views)
        arrays: dict[Form, list[Any]] = {form: [] for form in self.forms}
        while batch := [*islice(clips, BATCH[compute.device])]:
            for form, some in encoded(batch, self.forms, tower, compute).items():
                arrays[form].extend(some)
        return arrays


class Extractors(Protocol):
    """Copies of the image tower on other machines."""

    @property
    def compute(self) -> Compute: ...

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
    """By key, those that some part needs beside it."""

    def read(self, groups: Sequence[Sequence[View]], needs: Needs, progress: Progress) -> list[Images]:
        """Return each group's images, and report how many of the uncached views are done.

        Groups never share a batch, so that not even the rounding of one split depends on another's images.
        """
        identity, precision = self.encoder.identity, self._extractors.compute.precisions.image
        name, holds = f"features-v1-{identity.fingerprint}-{precision}", f"{precision} features from {identity.name}"
        with open_cache(name, holds, must_keep=self.must_keep) as cache:
            stores: _Stores = {**self._row_stores(needs, cache), **self._file_stores(needs)}
            jobs = [*self._jobs(groups, stores)]
            done, total = 0, sum(len(job.views) for job in jobs)
            if jobs:
                progress(done, total)
            for at, arrays in self._extractors.encode(self._transform, jobs):
                for form in jobs[at].forms:
                    stores[form].add(jobs[at].views, arrays[form])
                done += len(jobs[at].views)
                progress(done, total)
        found = [_images({form: store.read(group) for form, store in stores.items()}) for group in groups]
        for key in needs.encoders:
            reader = replace(self, encoder=self.further[key], extractors=None)
            pairs = zip(found, reader.read(groups, Needs(features=True), progress), strict=True)
            found = [own.with_further(key, other) for own, other in pairs]
        return found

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
                yield at, job.encoded(transform, self.encoder.tower, self.compute, pool)

    @property
    def _extractors(self) -> Extractors:
        return self.extractors or self

    @cached_property
    def _transform(self) -> ViewTransform:
        preprocess = self.encoder.tower.preprocess.with_resize(self.resize)
        return ViewTransform(preprocess, self.frames, self.as_published, self.pixels)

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
        name, tokens = f"hidden-v1-{identity.fingerprint}-{compute.precisions.image}", (blocks.tokens, blocks.width)
        if needs.patches:
            folder = Folder(f"{name}-patches", f"patch tokens from {identity.name}", "float16")
            stores["patches"] = FileStore(folder, transform.key, lambda _: tokens)
        for depth in needs.hidden:
            folder = Folder(f"{name}-{depth}", f"states after layer {depth} of {identity.name}", hidden_type(compute))
            stores[depth] = FileStore(folder, transform.key, lambda view: (transform.frames_of(view), *tokens))
        return stores

    def _jobs(self, groups: Sequence[Sequence[View]], stores: _Stores) -> Iterator[Job]:
        seen, device = set[bytes](), self._extractors.compute.device
        size = BATCH[device] * (
            1 if any(isinstance(each, FileStore) for each in stores.values()) else _BATCHES_A_JOB[device]
        )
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
