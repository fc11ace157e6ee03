"""A few kilobytes of an image, and the two tests that tell from them whether two images show the same thing."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

SIDE = 160
"""Keypoints are sought in an image of this many pixels squared. Larger ones cost more, and found no more bursts."""
TURNS = 8
"""The ways in which an image can be mirrored and turned by right angles."""
WINDOWS = [(1.0, 0.0, 0.0), (0.87, 0.5, 0.5), *((0.87, left, top) for left in (0.0, 1.0) for top in (0.0, 1.0))]
"""The parts of an image whose layout is taken, so that a slight crop resembles one of them.

Each has a share of the width and height, and how much of the rest lies to its left and above it.
"""

_THUMBNAIL, _ROUGH, _LAYOUT = 48, 24, 8
_COLOUR_LEVELS = 4
_MOST_KEYPOINTS, _LEAST_AREA = 250, 80**2
_KEYPOINT_BYTES = 2 + 16
_LEAST_OVERLAP = 0.5
# Only a rough match between these mismatches is worth refining in full size.
_CLOSE, _PROMISING = 0.03, 0.7
# The very lowest frequencies would drown the others, and the mean counts for nothing.
_WEIGHTS = np.hypot(*np.mgrid[:_LAYOUT, :_LAYOUT]).ravel() ** 0.5
_FAINT, _BAR_NOISE = 0.01, 12
# A mirror turns over the rows of a descriptor's 4 by 4 cells, and reverses the 8 directions in each.
_MIRRORED_BITS = np.arange(128).reshape(4, 4, 8)[::-1, :, -np.arange(8)].ravel()
_CLEAR_LEAD, _SLACK, _MOST_ZOOM = 0.9, 0.03, 3.3
# Two views of a scene agree in this many of 12 by 12 cells, which span this share of an image. The print on a
# carton, which recurs in every photo of that product, spans less.
_CELLS, _LEAST_CELLS, _LEAST_SPAN = 12, 9, 0.25


@dataclass(frozen=True, slots=True)
class Sketch:
    """What is kept of an image."""

    thumbnail: Bytes
    """In grey, and squashed to a square."""
    colours: Bytes
    """The square roots of a colour histogram."""
    keypoints: Bytes
    """A row for each of SIFT's (Lowe, 2004): its place, and a bit for each value of its descriptor."""

    @classmethod
    def of(cls, image: Image.Image) -> Self:
        image = _without_bars(image)
        scale = min(1.0, SIDE / math.sqrt(image.width * image.height))
        small = image.resize([math.ceil(scale * side) for side in image.size], Image.Resampling.BILINEAR)
        grey = np.asarray(small.convert("L"))
        side = max(_LAYOUT, min(_THUMBNAIL, math.isqrt(grey.size)))
        counts = cv2.calcHist([np.asarray(small)], [0, 1, 2], None, [_COLOUR_LEVELS] * 3, [0, 256] * 3)
        colours = 255 * np.sqrt(counts.ravel() / grey.size)
        return cls(_resized(grey, side), colours.astype(np.uint8), _keypoints(grey))

    def to_bytes(self) -> bytes:
        return bytes([len(self.thumbnail)]) + b"".join(map(bytes, (self.thumbnail, self.colours, self.keypoints)))

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self | None:
        """Return `None` for bytes that cannot be one."""
        side, values = int.from_bytes(stored[:1]), np.frombuffer(stored[1:], np.uint8)
        thumbnail, colours, keypoints = np.split(values, [side**2, side**2 + _COLOUR_LEVELS**3])
        if side < _LAYOUT or len(colours) < _COLOUR_LEVELS**3 or len(keypoints) % _KEYPOINT_BYTES:
            return None
        return cls(thumbnail.reshape(side, side), colours, keypoints.reshape(-1, _KEYPOINT_BYTES))

    def mirrored_keypoints(self) -> Bytes:
        across, down, descriptors = np.split(self.keypoints, [1, 2], axis=1)
        bits = np.unpackbits(descriptors, axis=1)[:, _MIRRORED_BITS]
        return np.hstack([255 - across, down, np.packbits(bits, axis=1)])

    def layouts(self) -> Floats:
        """Return the lowest frequencies of its light and dark, as unit vectors: [windows, 64]."""
        side, found = len(self.thumbnail), []
        for share, *margins in WINDOWS:
            inner = round(share * side)
            left, top = (round(margin * (side - inner)) for margin in margins)
            window = self.thumbnail[top : top + inner, left : left + inner].astype(np.float32)
            frequencies = cv2.dct(_resized(window, 2 * _LAYOUT))[:_LAYOUT, :_LAYOUT]
            found.append(frequencies.ravel() * _WEIGHTS)
        return unit(np.array(found))


class Pose(NamedTuple):
    """Roughly how one image lies on another."""

    turn: int = 0
    window: int = 0
    """The place in `WINDOWS` of the part of the other that it shows."""


def unit(rows: NDArray[Any]) -> Floats:
    rows = rows.astype(np.float32)
    return np.asarray(rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(min=_FAINT))


def turned_layouts(layouts: Floats, turn: int) -> Floats:
    """Return those of the turned images. Mirroring changes the sign of the odd frequencies."""
    signs = (-1) ** np.arange(_LAYOUT, dtype=np.float32)
    grids = layouts.reshape(-1, _LAYOUT, _LAYOUT)
    grids = grids.swapaxes(1, 2) if turn & 4 else grids
    grids = grids * signs if turn & 1 else grids
    grids = grids * signs[:, None] if turn & 2 else grids
    return grids.reshape(layouts.shape)


def mismatch(one: Sketch, other: Sketch, pose: Pose) -> float:
    """Lay one image on the other, and return how far their fine detail differs: 0 for a copy, 1 for a stranger."""
    side = min(len(one.thumbnail), len(other.thumbnail))
    ours = _resized(_turned(one.thumbnail, pose.turn).astype(np.float32), side)
    theirs = _resized(other.thumbnail.astype(np.float32), side)
    share, left, top = WINDOWS[pose.window]
    spare = (1 - share) * (side - 1)
    warp = np.array([[share, 0, left * spare], [0, share, top * spare]], np.float32)
    lowest = _mismatch_under(warp, ours, theirs)
    for size in sorted({min(_ROUGH, side), side}):
        if (refined := _refined(warp, ours, theirs, size)) is None:
            break
        warp, lowest = refined, min(lowest, _mismatch_under(refined, ours, theirs))
        if not _CLOSE < lowest < _PROMISING:
            break
    # Very few pixels often agree by chance.
    return min(1.0, lowest * max(1, _ROUGH / side) ** 4)


def still_mismatch(one: Sketch, other: Sketch) -> float:
    """Return the mismatch of two images as they lie."""
    if one.thumbnail.shape != other.thumbnail.shape or len(one.thumbnail) < _ROUGH:
        return 1.0
    ours, theirs = (each.thumbnail.astype(np.float32) for each in (one, other))
    return _mismatch_under(np.eye(2, 3, dtype=np.float32), ours, theirs)


def show_one_scene(one: Sketch, other: Sketch) -> bool:
    """Tell whether the same things lie in the same order over much of an image, as they do in a burst."""
    if min(len(one.keypoints), len(other.keypoints)) < _LEAST_CELLS:
        return False
    return _agree(one.keypoints, other.keypoints) or _agree(one.mirrored_keypoints(), other.keypoints)


def _agree(our_keypoints: Bytes, their_keypoints: Bytes) -> bool:
    ours, theirs = _matched_places(our_keypoints, their_keypoints)
    if len(ours) < _LEAST_CELLS:
        return False
    warp, agrees = cv2.estimateAffine2D(ours, theirs, ransacReprojThreshold=_SLACK, maxIters=300, refineIters=0)
    if warp is None:
        return False
    most, least = np.linalg.svd(warp[:, :2], compute_uv=False)
    if np.linalg.det(warp[:, :2]) < 0 or most > 2 * least or not 1 / _MOST_ZOOM < least < _MOST_ZOOM:
        return False
    sides = [places[agrees[:, 0] > 0] for places in (ours, theirs)]
    cells = min(len({*map(tuple, (places * _CELLS).astype(int).tolist())}) for places in sides)
    span = max(cv2.contourArea(cv2.convexHull(places)) for places in sides)
    return cells >= _LEAST_CELLS and span >= _LEAST_SPAN


def _without_bars(image: Image.Image) -> Image.Image:
    """Cut off the even bars that pad an image to a square. They would hide its layout, and match every other's."""
    rough = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.NEAREST).convert("L"), np.int16)
    is_picture = np.abs(rough - rough[0, 0]) > _BAR_NOISE
    box = []
    for axis, length in enumerate(image.size):
        lines = np.flatnonzero(is_picture.any(axis=axis))
        first, last = (lines[0], lines[-1]) if len(lines) else (0, SIDE - 1)
        # Bars are equally wide, and the picture begins all along them at once.
        are_bars = 0 < first < SIDE // 3 and abs(first + last + 1 - SIDE) <= 2
        are_bars = are_bars and is_picture.take([first + 2, last - 2], axis=1 - axis).mean() > 0.8
        box.append(math.ceil(first * length / SIDE) if are_bars and length >= _THUMBNAIL else 0)
    return image.crop((box[0], box[1], image.width - box[0], image.height - box[1]))


def _keypoints(grey: Bytes) -> Bytes:
    sift = cv2.SIFT.create(_MOST_KEYPOINTS)
    found, descriptors = sift.detectAndCompute(grey, None) if grey.size >= _LEAST_AREA else ((), None)
    if descriptors is None or not found:
        return np.zeros((0, _KEYPOINT_BYTES), np.uint8)
    places = 255 * np.array([each.pt for each in found]) / grey.shape[::-1]
    bits = np.packbits(descriptors > np.median(descriptors, axis=1, keepdims=True), axis=1)
    return np.hstack([places.round().astype(np.uint8), bits])


def _matched_places(ours: Bytes, theirs: Bytes) -> tuple[Floats, Floats]:
    """Return the places of the keypoints whose nearest partner is clearly nearer than the next. None is used twice."""
    distances, nearest = cv2.batchDistance(ours[:, 2:], theirs[:, 2:], cv2.CV_32S, normType=cv2.NORM_HAMMING, K=2)
    clear = np.flatnonzero(distances[:, 0] < _CLEAR_LEAD * distances[:, 1])
    clear = clear[distances[clear, 0].argsort(kind="stable")]
    partners, firsts = np.unique(nearest[clear, 0], return_index=True)
    first, second = np.array([ours[clear[firsts], :2] / 255, theirs[partners, :2] / 255], np.float32)
    return first, second


def _refined(warp: Floats, ours: Floats, theirs: Floats, size: int) -> Floats | None:
    """Improve an affine map by the enhanced correlation coefficient (Evangelidis and Psarakis, 2008), at this size."""

    def scaled(warp: Floats, scale: float) -> Floats:
        shift = scale * warp[:, 2] + (scale - 1) / 2 * (1 - warp[:, :2].sum(axis=1))
        return np.column_stack([warp[:, :2], shift]).astype(np.float32)

    # Without the slow changes of light, on which it would settle too soon.
    first, second = (
        each - cv2.GaussianBlur(each, (0, 0), 4) for each in (_resized(ours, size), _resized(theirs, size))
    )
    found, until = scaled(warp, size / len(ours)), (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 15, 1e-3)
    try:
        cv2.findTransformECC(first, second, found, cv2.MOTION_AFFINE, until, np.ones((size, size), np.uint8), 3)
    except cv2.error:  # which is how it says that the images are unrelated
        return None
    return scaled(found, len(ours) / size)


def _mismatch_under(warp: Floats, ours: Floats, theirs: Floats) -> float:
    size, backwards = ours.shape, cv2.WARP_INVERSE_MAP
    laid = cv2.warpAffine(theirs, warp, size, None, backwards | cv2.INTER_LINEAR, cv2.BORDER_REPLICATE)
    overlap = cv2.warpAffine(np.ones_like(theirs), warp, size, None, backwards | cv2.INTER_NEAREST) > 0
    if overlap.mean() * min(1.0, np.linalg.det(warp[:, :2])) < _LEAST_OVERLAP:
        return 1.0
    return max(0.0, 1 - float(np.dot(_detail(ours, overlap), _detail(laid, overlap))))


def _detail(grey: NDArray[Any], within: NDArray[np.bool_]) -> Floats:
    """Strong edges, which look-alikes share, are capped so that they count no more than texture."""
    fine = cv2.GaussianBlur(grey, (0, 0), 0.7)
    detail = (fine - cv2.GaussianBlur(fine, (0, 0), 1.5))[within]
    cap = 0.25 * detail.std() + 0.3
    return unit(detail / np.hypot(detail, cap))


def _turned(grey: Bytes, turn: int) -> Bytes:
    grey = grey.T if turn & 4 else grey
    grey = grey[:, ::-1] if turn & 1 else grey
    return np.ascontiguousarray(grey[::-1] if turn & 2 else grey)


def _resized(grey: NDArray[Any], side: int) -> NDArray[Any]:
    return cv2.resize(grey, (side, side), interpolation=cv2.INTER_AREA)
