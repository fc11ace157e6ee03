"""Views in the forms that prompts need. Each is computed once, and then comes from the cache."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any, Protocol

import torch
from torch.nn import functional

from pretune.backbone.compute import Compute
from pretune.backbone.image_tower import Clip, ImageTower
from pretune.backbone.loading import Backbone
from pretune.cache import Cache, open_cache
from pretune.data.inspection import DECODING_THREADS, Progress
from pretune.data.pixel_range import USUAL_RULES, PixelRules
from pretune.features.images import Images, encoded, hidden_type
from pretune.features.needs import Form, Needs
from pretune.features.shelves import FileShelf, RowShelf
from pretune.features.stored_arrays import Folder, StoredArray
from pretune.features.views import Framing, View

BATCH = {"cpu": 8, "cuda": 128}
_BATCHES_A_JOB = {"cpu": 1, "cuda": 8}

_Shelves = Mapping[Form, RowShelf | FileShelf]


@dataclass(frozen=True)
class Job:
    """Views to encode together, and the forms that they lack."""

    views: list[View]
    forms: tuple[Form, ...]

    def encoded(self, framing: Framing, tower: ImageTower, compute: Compute, decoders: Executor) -> dict[Form, Any]:
        """Return each form's arrays. The later batches are decoded while the tower works on the earlier ones."""
        clips = decoders.map(framing.clip, self.views)
        arrays: dict[Form, list[Any]] = {form: [] for form in self.forms}
        while batch := [*islice(clips, BATCH[compute.device])]:
            for form, some in encoded(batch, self.forms, tower, compute).items():
                arrays[form].extend(some)
        return arrays


class Extractors(Protocol):
    """Copies of the image tower on other machines."""

    @property
    def compute(self) -> Compute: ...

    def encode(self, framing: Framing, jobs: Sequence[Job]) -> Iterator[tuple[int, dict[Form, Any]]]:
        """Yield each job's place and its arrays, in any order."""


@dataclass(frozen=True)
class Reader:
    """Turns views into a backbone's inputs and outputs."""

    backbone: Backbone
    compute: Compute
    resize: str
    frames: int
    as_published: bool
    pixels: PixelRules = USUAL_RULES
    extractors: Extractors | None = None
    must_keep: bool = True
    """Whether a cache that cannot take the features is an error."""

    def read(self, groups: Sequence[Sequence[View]], needs: Needs, progress: Progress) -> list[Images]:
        """Return each group's images, and report how many of the uncached views are done.

        Groups never share a batch, so that not even the rounding of one split depends on another's images.
        """
        identity, precision = self.backbone.identity, self._encoder.compute.precision
        name, holds = f"features-v1-{identity.fingerprint}-{precision}", f"{precision} features from {identity.name}"
        with open_cache(name, holds, must_keep=self.must_keep) as cache:
            shelves: _Shelves = {**self._row_shelves(needs, cache), **self._file_shelves(needs)}
            jobs = [*self._jobs(groups, shelves)]
            done, total = 0, sum(len(job.views) for job in jobs)
            if jobs:
                progress(done, total)
            for at, arrays in self._encoder.encode(self._framing, jobs):
                for form in jobs[at].forms:
                    shelves[form].add(jobs[at].views, arrays[form])
                done += len(jobs[at].views)
                progress(done, total)
        return [_images({form: shelf.read(group) for form, shelf in shelves.items()}) for group in groups]

    def stored_arrays(self, views: Sequence[View], needs: Needs) -> list[StoredArray]:
        """Return the files that reading these will leave in the cache."""
        return [array for shelf in self._file_shelves(needs).values() for array in shelf.read(views)]

    def clips(self, views: Sequence[View]) -> Iterator[list[Clip]]:
        """Yield the views' pixels, a batch at a time and without the cache."""
        size = BATCH[self.compute.device]
        with ThreadPoolExecutor(DECODING_THREADS) as pool:
            for first in range(0, len(views), size):
                yield list(pool.map(self._framing.clip, views[first : first + size]))

    def encode(self, framing: Framing, jobs: Sequence[Job]) -> Iterator[tuple[int, dict[Form, Any]]]:
        """Do in this process what `Extractors` do."""
        with ThreadPoolExecutor(DECODING_THREADS) as pool:
            for at, job in enumerate(jobs):
                yield at, job.encoded(framing, self.backbone.image, self.compute, pool)

    @property
    def _encoder(self) -> Extractors:
        return self.extractors or self

    @cached_property
    def _framing(self) -> Framing:
        preprocess = self.backbone.image.preprocess.with_resize(self.resize)
        return Framing(preprocess, self.frames, self.as_published, self.pixels)

    def _row_shelves(self, needs: Needs, cache: Cache) -> dict[Form, RowShelf]:
        """An image's feature follows from its frames', so only one of the two is kept."""
        width, key = self.backbone.text.feature_width, self._framing.key
        if needs.frames:
            of_frames = partial(key, variant=f" each of {self.frames} frames")
            return {"frames": RowShelf(cache, of_frames, (self.frames, width))}
        return {"features": RowShelf(cache, key, (width,))} if needs.features else {}

    def _file_shelves(self, needs: Needs) -> dict[Form, FileShelf]:
        framing, identity, compute = self._framing, self.backbone.identity, self._encoder.compute
        width, height = framing.preprocess.size
        shelves: dict[Form, FileShelf] = {}
        if needs.pixels:
            folder = Folder("pixels-v1", "decoded pixels", "uint8")
            shelves["pixels"] = FileShelf(folder, framing.key, lambda view: (framing.frames_of(view), 3, height, width))
        if not (blocks := self.backbone.image.blocks):
            return shelves
        name, tokens = f"hidden-v1-{identity.fingerprint}-{compute.precision}", (blocks.tokens, blocks.width)
        if needs.patches:
            folder = Folder(f"{name}-patches", f"patch tokens from {identity.name}", "float16")
            shelves["patches"] = FileShelf(folder, framing.key, lambda _: tokens)
        for depth in needs.hidden:
            folder = Folder(f"{name}-{depth}", f"states after layer {depth} of {identity.name}", hidden_type(compute))
            shelves[depth] = FileShelf(folder, framing.key, lambda view: (framing.frames_of(view), *tokens))
        return shelves

    def _jobs(self, groups: Sequence[Sequence[View]], shelves: _Shelves) -> Iterator[Job]:
        seen, device = set[bytes](), self._encoder.compute.device
        size = BATCH[device] * (
            1 if any(isinstance(each, FileShelf) for each in shelves.values()) else _BATCHES_A_JOB[device]
        )
        for group in groups:
            by_forms = defaultdict[tuple[Form, ...], list[View]](list)
            for view in group:
                if (key := self._framing.key(view)) not in seen:
                    seen.add(key)
                    by_forms[tuple(form for form, shelf in shelves.items() if not shelf.has(view))].append(view)
            by_forms.pop((), None)
            for forms, views in by_forms.items():
                yield from (Job(views[first : first + size], forms) for first in range(0, len(views), size))


def _images(forms: dict[Form, Any]) -> Images:
    if "frames" in forms:
        forms["features"] = functional.normalize(torch.from_numpy(forms["frames"]).mean(dim=1), dim=-1).numpy()
    return Images.of_forms(forms)
