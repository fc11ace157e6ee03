"""Where each form of a view is kept. Both kinds of store know a view by its key."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pretune.cache import Cache, cache_folder
from pretune.features.stored_arrays import Folder, StoredArray
from pretune.features.views import View

_LARGEST, _ROUNDING = 1e6, 0.01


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
