"""The nearest vectors among many, in a time that grows about as their number does."""

import numpy as np
from numpy.typing import NDArray

from pretune.data.groups.sketch import Floats

Places = NDArray[np.intp]

_CELL, _CELLS_PROBED = 256, 12
_AT_ONCE = 2048


class Index:
    """Sorts unit vectors into cells around some of their own number. A query looks only into the nearest cells."""

    def __init__(self, vectors: Floats) -> None:
        self._vectors = vectors
        self._centres = vectors[::_CELL] if len(vectors) > _CELL * _CELLS_PROBED else vectors[:1]
        self._members = self._by_cell(vectors, 1)

    def nearest(self, queries: Floats, count: int) -> tuple[Floats, Places]:
        """Return each query's highest similarities and their places, the best first. Missing ones are below -1."""
        similarities = np.full((len(queries), count), -2, np.float32)
        places = np.zeros((len(queries), count), np.intp)
        for members, askers in zip(self._members, self._by_cell(queries, _CELLS_PROBED), strict=True):
            for first in range(0, len(askers), _AT_ONCE):
                rows = askers[first : first + _AT_ONCE]
                offered = np.hstack([similarities[rows], queries[rows] @ self._vectors[members].T])
                offered_places = np.hstack([places[rows], np.broadcast_to(members, (len(rows), len(members)))])
                kept = highest(offered, count)
                similarities[rows] = np.take_along_axis(offered, kept, axis=1)
                places[rows] = np.take_along_axis(offered_places, kept, axis=1)
        return similarities, places

    def _by_cell(self, vectors: Floats, cells_each: int) -> list[Places]:
        batches = (vectors[first : first + _AT_ONCE] for first in range(0, len(vectors), _AT_ONCE))
        cells = np.concatenate([highest(batch @ self._centres.T, cells_each) for batch in batches])
        sizes = np.bincount(cells.ravel(), minlength=len(self._centres))
        return np.split(cells.argsort(axis=None, kind="stable") // cells.shape[1], sizes.cumsum()[:-1])


def highest(values: Floats, count: int) -> Places:
    """Return the places of each row's highest values, from the top down."""
    count = min(count, values.shape[1])
    top = np.argpartition(-values, count - 1, axis=1)[:, :count]
    order = np.take_along_axis(-values, top, axis=1).argsort(axis=1, kind="stable")
    return np.take_along_axis(top, order, axis=1)
