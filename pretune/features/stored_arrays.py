"""Pixels and hidden states, which are too large for memory. Each is a file in the cache, and is mapped when it is read.

So all the trials on a machine share one copy, in the system's page cache, and the system drops what does not fit.
"""

import math
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pretune.atomic import write_atomically
from pretune.cache import cache_folder, label_folder
from pretune.errors import InputError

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
