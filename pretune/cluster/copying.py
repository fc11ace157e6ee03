"""Bringing pixels and hidden states from the driver's cache into that of a worker on another machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import filelock
import numpy as np
import ray
from numpy.typing import NDArray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pretune.cache import cache_folder
from pretune.features.stored_arrays import StoredArray, check_room, missing
from pretune.training.execution import Workload

_BYTES_A_CALL = 32_000_000


@dataclass(frozen=True)
class DriverCache:
    """Where the arrays were computed."""

    node: str
    folder: Path

    @classmethod
    def here(cls) -> Self:
        return cls(ray.get_runtime_context().get_node_id(), cache_folder())

    def copy_for(self, workload: Workload) -> None:
        """Fetch what this machine lacks. Of its workers, one does so while the others wait."""
        if not (wanted := missing(workload.stored_arrays())):
            return
        cache_folder().mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(cache_folder() / "copying.lock"):
            wanted = missing(wanted)
            check_room(wanted)
            on_driver = NodeAffinitySchedulingStrategy(self.node, soft=False)
            read: Any = ray.remote(_read).options(num_cpus=0, scheduling_strategy=on_driver)
            size = max(1, _BYTES_A_CALL // max((array.bytes for array in wanted), default=1))
            for first in range(0, len(wanted), size):
                arrays = wanted[first : first + size]
                for array, content in zip(arrays, ray.get(read.remote(arrays, self.folder)), strict=True):
                    array.write(content)


def _read(arrays: Sequence[StoredArray], cache: Path) -> list[NDArray[Any]]:
    return [np.fromfile(array.path_in(cache), array.folder.dtype).reshape(array.shape) for array in arrays]
