"""Image features, each computed once."""

import hashlib
import io
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from pretune.backbone.compute import Compute
from pretune.backbone.feature_cache import open_feature_cache
from pretune.backbone.loading import Backbone
from pretune.backbone.preprocess import Preprocess
from pretune.data.dataset import Example
from pretune.errors import InputError, bullets, cause_of
from pretune.seeds import derive_seed

_BATCH = {"cpu": 8, "cuda": 128}
_UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


@dataclass(frozen=True)
class View:
    """One way of seeing one image."""

    example: Example
    digest: str
    """The hash of the image file's bytes."""
    augment: str = "none"
    number: int = 0


def plain_views(examples: Sequence[Example]) -> list[View]:
    """Read and hash the images, naming all the files that are missing or are not images."""
    views, problems = [], []
    for example in examples:
        try:
            file = example.read()
            Image.open(io.BytesIO(file))
            views.append(View(example, hashlib.sha256(file).hexdigest()))
        except _UNREADABLE as error:
            problems.append(_describe(example, error))
    if problems:
        raise _unreadable(problems)
    return views


def image_features(
    backbone: Backbone,
    groups: Sequence[Sequence[View]],
    preprocess: Preprocess,
    compute: Compute,
    progress: Callable[[int, int], None],
) -> list[NDArray[np.float32]]:
    """Return unit features [views, width] for each group, and report how many of the uncached ones are done.

    Groups never share a batch, so that not even the rounding of one split depends on another's images.
    """
    keyed = [[(_key(view, preprocess), view) for view in group] for group in groups]

    def pixels(view: View) -> Tensor:
        try:
            return preprocess(view.example.read(), view.augment, derive_seed(view.digest, view.number))
        except _UNREADABLE as error:
            raise _unreadable([_describe(view.example, error)]) from error

    with open_feature_cache(backbone.identity.fingerprint, compute.precision) as cache, ThreadPoolExecutor() as pool:
        known = {key: feature for group in keyed for key, _ in group if (feature := cache.get(key)) is not None}
        cached, wanted = len(known), len({key for group in keyed for key, _ in group})
        for group in keyed:
            missing = list({key: view for key, view in group if key not in known}.items())
            for first in range(0, len(missing), _BATCH[compute.device]):
                progress(len(known) - cached, wanted - cached)
                keys, views = zip(*missing[first : first + _BATCH[compute.device]], strict=True)
                features = backbone.image.encode(torch.stack(list(pool.map(pixels, views))), compute).numpy()
                cache.add(zip(keys, features, strict=True))
                known.update(zip(keys, features, strict=True))
        if wanted > cached:
            progress(wanted - cached, wanted - cached)
    width = len(next(iter(known.values())))
    return [np.array([known[key] for key, _ in group], np.float32).reshape(-1, width) for group in keyed]


def _key(view: View, preprocess: Preprocess) -> bytes:
    return hashlib.sha256(repr((view.digest, view.augment, view.number, astuple(preprocess))).encode()).digest()


def _describe(example: Example, error: Exception) -> str:
    cause = "not an image" if isinstance(error, UnidentifiedImageError) else getattr(error, "strerror", None)
    return f"{example.source!s}: {cause or cause_of(error)}"


def _unreadable(problems: list[str]) -> InputError:
    return InputError(f"These images cannot be read. Restore them, or remove their rows:{bullets(problems)}")
