"""Which images are near-copies of one another, and which merely look alike.

Each image is tested against the few that resemble it most, and against the next file of its class. A pair is linked
for one of three reasons.

- It is a *copy*: the two match far better than either matches its other look-alikes, or they match as they lie.
- It is two *frames*: the class's files match their neighbours far better than they match distant files.
- It is *likely* to be part of a burst, or of many copies. Among digits or solar cells, strangers pass that test too.
  So such links are dropped where they would join most of a class, or where the set that they make is not distinct.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import compress, pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pretune.data.groups.sketch import (
    TURNS,
    WINDOWS,
    Floats,
    Pose,
    Sketch,
    mismatch,
    show_one_scene,
    still_mismatch,
    turned_layouts,
    unit,
)
from pretune.data.inspection import Progress

Places = NDArray[np.intp]

_CELL, _CELLS_PROBED = 256, 12
_VECTORS_AT_ONCE = 2048

Pair = tuple[int, int]
_Answer = TypeVar("_Answer")

_FIRST_CANDIDATES, _CANDIDATES, _SCENE_CANDIDATES = 4, 10, 20
# The highest mismatch of a still video's frames, of a copy, of what is nearly one, and of the next frame.
_STILL, _COPY, _NEAR, _FRAME = 0.03, 0.2, 0.3, 0.5
# A copy has at most this share of the mismatch of the sixth best match.
_CROWD, _STANDS_OUT = 6, 0.3
_ROUNDING = 1e-3
_SAME_COLOURS = 0.95
# A class is made of videos if two thirds of its files have at most this share of a distant file's mismatch with the
# next. Look-alikes that were photographed batch by batch reach about half.
_FRAME_SHARE, _LEAST_IN_VIDEOS = 0.7, 2 / 3
_FEWEST_FRAMES, _DISTANT_PAIRS = 8, 40
_FEWEST_SETS, _STRETCHES = 3, 5
# Where a set is not distinct, a part of it may be, if its strangers are so many times as far.
_STRICTER, _GAP = (0.1, 0.05), 2.5
_MOST_OF_A_CLASS, _MOST_WITH_STRANGERS = 0.8, 0.25
_FEW_TESTED = 2
_AT_ONCE = 256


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
            for first in range(0, len(askers), _VECTORS_AT_ONCE):
                rows = askers[first : first + _VECTORS_AT_ONCE]
                offered = np.hstack([similarities[rows], queries[rows] @ self._vectors[members].T])
                offered_places = np.hstack([places[rows], np.broadcast_to(members, (len(rows), len(members)))])
                kept = highest(offered, count)
                similarities[rows] = np.take_along_axis(offered, kept, axis=1)
                places[rows] = np.take_along_axis(offered_places, kept, axis=1)
        return similarities, places

    def _by_cell(self, vectors: Floats, cells_each: int) -> list[Places]:
        batches = (vectors[first : first + _VECTORS_AT_ONCE] for first in range(0, len(vectors), _VECTORS_AT_ONCE))
        cells = np.concatenate([highest(batch @ self._centres.T, cells_each) for batch in batches])
        sizes = np.bincount(cells.ravel(), minlength=len(self._centres))
        return np.split(cells.argsort(axis=None, kind="stable") // cells.shape[1], sizes.cumsum()[:-1])


def highest(values: Floats, count: int) -> Places:
    """Return the places of each row's highest values, from the top down."""
    count = min(count, values.shape[1])
    top = np.argpartition(-values, count - 1, axis=1)[:, :count]
    order = np.take_along_axis(-values, top, axis=1).argsort(axis=1, kind="stable")
    return np.take_along_axis(top, order, axis=1)


def find_near_copies(
    sketches: Sequence[Sketch], labels: Sequence[int], progress: Progress = lambda *_: None, tested: Sequence[int] = ()
) -> tuple[Places, list[int]]:
    """Return a number for each image, which its near-copies share, and the labels of the classes that are all alike.

    Each class's images must be in the order of their names. If the places of some `tested` ones are given, a class is
    all alike only if most of those are too, however many copies of a few of them there are.
    """
    search, count = _Search(sketches, np.array(labels), progress), len(labels)

    def fills_its_class(sets: Places) -> NDArray[np.bool_]:
        of_tested = np.bincount(sets[[*tested]], minlength=sets.max() + 1)[sets]
        return _fills_its_class(sets, search.labels) & (
            of_tested > max(_FEW_TESTED, len(tested) / 2) if tested else True
        )

    sure, scenes = [*search.copies(), *search.stills(), *search.frames()], search.scenes()
    kept, is_alike = [*sure], np.zeros(count, bool)
    for likely, near in (
        ([*search.close_pairs(_COPY), *scenes], [*search.pairs_below(_NEAR), *scenes]),
        *((search.close_pairs(most), search.pairs_below(_GAP * most)) for most in _STRICTER),
    ):
        within = [pair for pair in likely if labels[pair[0]] == labels[pair[1]]]
        sets = linked_sets(count, [*sure, *within])
        fills_class = fills_its_class(sets)
        is_kept = _is_distinct(sets, near) & ~fills_class
        kept += (pair for pair in within if is_kept[pair[0]])
        is_alike |= fills_class

    sets = linked_sets(count, kept)
    # One video that is all or nearly all of its class is cut into stretches, since nothing could be scored otherwise.
    is_whole = fills_its_class(sets)
    for label in np.unique(search.labels[is_whole]):
        frames = np.flatnonzero(is_whole & (search.labels == label))
        if len(frames) >= _FEWEST_FRAMES and len(np.unique(sets[search.labels == label])) < _FEWEST_SETS:
            sets[frames] = sets.max() + 1 + np.arange(len(frames)) * _STRETCHES // len(frames)
    return sets, np.unique(search.labels[is_alike & ~_fills_its_class(sets, search.labels)]).tolist()


def _is_distinct(sets: Places, near: Sequence[Pair]) -> NDArray[np.bool_]:
    """Tell of each image whether few of its set are near to an image outside it."""
    sizes, at_the_edge = np.bincount(sets), {image for pair in near if sets[pair[0]] != sets[pair[1]] for image in pair}
    return np.asarray(np.bincount(sets[[*at_the_edge]], minlength=len(sizes)) <= _MOST_WITH_STRANGERS * sizes)[sets]


def _fills_its_class(sets: Places, labels: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Tell of each image whether its set has most of its class."""
    _, kinds, counts = np.unique(labels * (sets.max() + 1) + sets, return_inverse=True, return_counts=True)
    return np.asarray(counts[kinds] > _MOST_OF_A_CLASS * np.bincount(labels)[labels])


def linked_sets(count: int, pairs: Sequence[Pair]) -> Places:
    """Give each of so many things a number, which is the same for all that any chain of pairs connects."""
    ends = np.array(pairs, np.intp).reshape(-1, 2).T
    graph = coo_array((np.ones(len(pairs), bool), tuple(ends)), (count, count))
    return np.asarray(connected_components(graph, directed=False)[1], np.intp)


class _Search:
    """The pairs that are worth testing, and the results of the tests. A pair has its lower place first."""

    def __init__(self, sketches: Sequence[Sketch], labels: NDArray[np.int64], progress: Progress) -> None:
        self._sketches, self.labels, self._progress = sketches, labels, progress
        self._colours = unit(np.array([each.colours for each in sketches]))
        self._classes = np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1])
        self._mismatches: dict[Pair, float] = {}
        self._distant: dict[int, list[float]] = {}
        self._look_alikes, self._poses, self._similarities = _look_alikes(sketches)

        successive = [(pair, Pose()) for members in self._classes for pair in pairwise(members.tolist())]
        self._measure([*self._posed(range(len(sketches)), _FIRST_CANDIDATES), *successive])
        matched = {image for pair in self.pairs_below(_NEAR) for image in pair}
        self._measure(self._posed(sorted(matched), _CANDIDATES))

    def pairs_below(self, most: float) -> list[Pair]:
        return [pair for pair, value in self._mismatches.items() if value <= most]

    def copies(self) -> Iterator[Pair]:
        """A shape in another colour is no copy, if it also has another label."""
        for one, other in self.pairs_below(_COPY):
            stands_out = max(self._mismatches[one, other], _ROUNDING) <= _STANDS_OUT * self._crowd[[one, other]].min()
            same_colours = self._colours[one] @ self._colours[other] >= _SAME_COLOURS
            if stands_out and (same_colours or self.labels[one] == self.labels[other]):
                yield one, other

    def frames(self) -> Iterator[Pair]:
        """Yield the successive files of the classes that are made of videos."""
        for label, members in enumerate(self._classes):
            pairs = [*pairwise(members.tolist())]
            values = np.array([self._mismatches[pair] for pair in pairs])
            if len(members) < _FEWEST_FRAMES or np.median(values) > _FRAME:
                continue
            is_linked = values <= min(_FRAME, _FRAME_SHARE * self._distant_mismatches(label)[0])
            if is_linked.mean() >= _LEAST_IN_VIDEOS:
                yield from (pairs[at] for at in np.flatnonzero(is_linked))

    def close_pairs(self, most: float) -> list[Pair]:
        """Return those that also match far better than their class's images usually do."""
        return [
            pair
            for pair in self.pairs_below(most)
            if self._mismatches[pair] <= _STANDS_OUT * self._distant_mismatches(self.labels[pair[0]])[1]
        ]

    def stills(self) -> Iterator[Pair]:
        """Yield the pairs of one class that match without being moved, however many others do."""
        for one, other in self.pairs_below(_STILL):
            if (
                self.labels[one] == self.labels[other]
                and still_mismatch(self._sketches[one], self._sketches[other]) <= _STILL
            ):
                yield one, other

    def scenes(self) -> list[Pair]:
        others = {*self._mismatches, *self._of_like_colours()}.difference(self.close_pairs(_COPY))
        untested = sorted(pair for pair in others if all(len(self._sketches[end].keypoints) for end in pair))
        agree = self._tested(lambda pair: show_one_scene(self._sketches[pair[0]], self._sketches[pair[1]]), untested)
        return [*compress(untested, agree)]

    @cached_property
    def _crowd(self) -> NDArray[np.float64]:
        """Each image's sixth lowest mismatch."""
        crowd, counts = np.ones(len(self.labels)), [0] * len(self.labels)
        for pair in sorted(self._mismatches, key=self._mismatches.__getitem__):
            for image in pair:
                counts[image] += 1
                if counts[image] == _CROWD:
                    crowd[image] = self._mismatches[pair]
        return crowd

    def _distant_mismatches(self, label: int) -> list[float]:
        """Return the lower quartile and the median, over some files that are far apart in their class's order."""
        members = self._classes[label]
        if label not in self._distant and len(members) >= _FEWEST_FRAMES:
            count, generator = len(members), np.random.default_rng(0)
            firsts = generator.integers(count, size=_DISTANT_PAIRS)
            seconds = (firsts + generator.integers(count // 3, count // 2 + 1, size=_DISTANT_PAIRS)) % count
            pairs = zip(members[firsts], members[seconds], strict=True)
            values = [mismatch(self._sketches[one], self._sketches[other], Pose()) for one, other in pairs]
            self._distant[label] = np.quantile(values, [0.25, 0.5]).tolist()
        return self._distant.get(label, [1.0, 1.0])

    def _posed(self, images: Sequence[int], count: int) -> Iterator[tuple[Pair, Pose]]:
        """Yield the most similar first, so that a pair is tested in the better of its two poses."""
        rows, ranks = np.divmod((-self._similarities[images, :count]).argsort(axis=None, kind="stable"), count)
        ours = np.array(images, np.intp)[rows]
        found = zip(
            *(each.tolist() for each in (ours, self._look_alikes[ours, ranks], self._poses[ours, ranks])), strict=True
        )
        return (((image, other), _POSES[pose]) for image, other, pose in found if other != image)

    def _measure(self, posed: Iterable[tuple[Pair, Pose]]) -> None:
        def measured(pair: Pair) -> float:
            (one, other), pose = wanted[pair]
            return mismatch(self._sketches[one], self._sketches[other], pose)

        wanted: dict[Pair, tuple[Pair, Pose]] = {}
        for ends, pose in posed:
            if (pair := (min(ends), max(ends))) not in self._mismatches:
                wanted.setdefault(pair, (ends, pose))
        self._mismatches.update(zip(wanted, self._tested(measured, [*wanted]), strict=True))

    def _of_like_colours(self) -> Iterator[Pair]:
        """Another view of a scene has another layout, but much the same colours."""
        for every in self._classes:
            if members := [image for image in every.tolist() if len(self._sketches[image].keypoints)]:
                colours = self._colours[members]
                _, nearest = Index(colours).nearest(colours, min(len(members), _SCENE_CANDIDATES + 1))
                for image, others in zip(members, nearest.tolist(), strict=True):
                    pairs = ((image, members[at]) for at in others if members[at] != image)
                    yield from ((min(pair), max(pair)) for pair in pairs)

    def _tested(self, test: Callable[[Pair], _Answer], pairs: list[Pair]) -> list[_Answer]:
        """Between its calls to OpenCV a test holds Python's lock, so more threads would gain nothing."""
        batches, answers = (pairs[first : first + _AT_ONCE] for first in range(0, len(pairs), _AT_ONCE)), []
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
            for batch in pool.map(lambda batch: [*map(test, batch)], batches):
                answers += batch
                self._progress(len(answers), len(pairs))
        return answers


_POSES = [Pose(turn, window) for turn in range(TURNS) for window in range(len(WINDOWS))]


def _look_alikes(sketches: Sequence[Sketch]) -> tuple[Places, Places, Floats]:
    """Return the images whose layout is most like each one's, their places in `_POSES`, and how alike they are.

    The image itself fills any gaps.
    """
    layouts = np.array([each.layouts() for each in sketches])
    index, own = Index(layouts.reshape(-1, layouts.shape[-1])), np.arange(len(sketches))[:, None]
    images: NDArray[Any] = own
    poses: NDArray[Any] = np.zeros_like(own)
    similarities: NDArray[Any] = np.zeros(own.shape, np.float32)
    for turn in range(TURNS):
        found, places = index.nearest(turned_layouts(layouts[:, 0], turn), 2 * _CANDIDATES)
        others, windows = np.divmod(places, len(WINDOWS))
        offered = (
            np.hstack([similarities, found]),
            np.hstack([images, others]),
            np.hstack([poses, turn * len(WINDOWS) + windows]),
        )
        # An image counts once, in its best pose.
        order = np.lexsort((-offered[0], offered[1]))
        similarities, images, poses = (np.take_along_axis(each, order, axis=1) for each in offered)
        similarities[(np.diff(images, prepend=-1) == 0) | (images == own)] = 0
        best = highest(similarities, _CANDIDATES)
        similarities, images, poses = (np.take_along_axis(each, best, axis=1) for each in (similarities, images, poses))
    return np.where(similarities > 0, images, own), poses, similarities
