"""Image features, each computed once and kept in the cache."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pretune.backbone.compute import Compute
from pretune.backbone.loading import Backbone
from pretune.cache import open_cache
from pretune.data.decoding import decode
from pretune.data.inspection import DECODING_THREADS, Picture, Progress
from pretune.errors import InputError
from pretune.seeds import derive_seed

BATCH = {"cpu": 8, "cuda": 128}


@dataclass(frozen=True)
class View:
    """One way of seeing one image."""

    picture: Picture
    augment: str = "none"
    number: int = 0


def image_features(
    backbone: Backbone,
    groups: Sequence[Sequence[View]],
    compute: Compute,
    *,
    resize: str,
    as_published: bool,
    progress: Progress,
) -> list[NDArray[np.float32]]:
    """Return unit features [views, width] for each group, and report how many of the uncached ones are done.

    Groups never share a batch, so that not even the rounding of one split depends on another's images.
    """
    preprocess, size = backbone.image.preprocess.with_resize(resize), BATCH[compute.device]
    recipe = repr((astuple(preprocess), as_published))
    keyed = [[(_key(view, recipe), view) for view in group] for group in groups]

    def pixels(view: View) -> Tensor:
        image = decode(_unchanged_file(view.picture), as_published=as_published)
        return preprocess(image, view.augment, derive_seed(view.picture.digest, view.number))

    name = f"features-v1-{backbone.identity.fingerprint}-{compute.precision}"
    holds = f"{compute.precision} features from {backbone.identity.name}"
    with open_cache(name, holds) as cache, ThreadPoolExecutor(DECODING_THREADS) as pool:
        known = {key: feature for group in keyed for key, _ in group if (feature := cache.get(key))}
        cached, wanted = len(known), len({key for group in keyed for key, _ in group})
        for group in keyed:
            missing = list({key: view for key, view in group if key not in known}.items())
            for first in range(0, len(missing), size):
                progress(len(known) - cached, wanted - cached)
                keys, views = zip(*missing[first : first + size], strict=True)
                features = backbone.image.encode(torch.stack(list(pool.map(pixels, views))), compute).numpy()
                batch = {key: feature.astype("<f4").tobytes() for key, feature in zip(keys, features, strict=True)}
                cache.add(batch.items())
                known |= batch
        if wanted > cached:
            progress(wanted - cached, wanted - cached)
    width = len(next(iter(known.values()))) // 4
    return [
        np.array([np.frombuffer(known[key], "<f4") for key, _ in group], np.float32).reshape(-1, width)
        for group in keyed
    ]


def _key(view: View, recipe: str) -> bytes:
    return hashlib.sha256(repr((view.picture.digest, view.augment, view.number, recipe)).encode()).digest()


def _unchanged_file(picture: Picture) -> bytes:
    """A file that changed since it was hashed would leave a wrong feature in the cache for good."""
    file = picture.example.read()
    if hashlib.sha256(file).hexdigest() != picture.digest:
        raise InputError(f"{picture.example.location} changed while pretune was reading it. Run the command again.")
    return file
