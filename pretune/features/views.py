"""From a way of seeing an image to its pixels."""

import hashlib
from dataclasses import astuple, dataclass
from functools import cached_property

import numpy as np

from pretune.backbone.image_tower import Clip
from pretune.backbone.preprocess import Preprocess
from pretune.data.decoding import decode
from pretune.data.files import is_video
from pretune.data.inspection import Picture
from pretune.data.pixel_range import EACH, USUAL_RULES, PixelRules
from pretune.data.video import decode_video
from pretune.errors import InputError, UnusableImageError
from pretune.seeds import derive_seed

_GO_ON = (
    "Restore it, and run the command again. To use the data as it now is, run it again with a new --out, if it has one."
)


@dataclass(frozen=True)
class View:
    """One way of seeing one image or video."""

    picture: Picture
    augment: str = "none"
    number: int = 0


@dataclass(frozen=True)
class ViewTransform:
    """How a view becomes pixels."""

    preprocess: Preprocess
    frames: int
    as_published: bool
    pixels: PixelRules = USUAL_RULES

    def clip(self, view: View) -> Clip:
        file = unchanged_file(view.picture)
        try:
            if is_video(view.picture.example.name):
                images = decode_video(file, self.frames)
            else:
                images = [decode(file, self.pixels, as_published=self.as_published)]
        except UnusableImageError as error:  # it was found sound on another machine, or with another decoder
            raise InputError(f"{view.picture.example.location} cannot be used: {error}.") from None
        # One seed, so that all of a video's frames are cropped and flipped alike.
        seed = derive_seed(view.picture.digest, view.number)
        return np.ascontiguousarray([self.preprocess(image, view.augment, seed) for image in images])

    def frames_of(self, view: View) -> int:
        return self.frames if is_video(view.picture.example.name) else 1

    def key(self, view: View, variant: str = "") -> bytes:
        """Return what the cache knows it by: all that decides its pixels."""
        picture = view.picture
        parts: list[object] = [picture.digest, view.augment, view.number, self._recipe + variant]
        if is_video(picture.example.name):
            parts.append(self.frames)
        for extent in self.pixels.scaled([picture.extent]) if self.pixels.pixel_range != EACH else ():
            parts += map(float, extent.range_under(self.pixels.pixel_range))
        if self.pixels.ignores(picture.fourth_band):
            parts.append("three bands")
        return hashlib.sha256(repr(tuple(parts)).encode()).digest()

    @cached_property
    def _recipe(self) -> str:
        return repr((astuple(self.preprocess), self.as_published))


def unchanged_file(picture: Picture) -> bytes:
    """A file that changed since it was hashed would leave a wrong feature in the cache for good."""
    place = picture.example.location
    try:
        file = picture.example.read()
    except OSError as error:
        raise InputError(
            f"{place} was there at the start, but now cannot be read: {error.strerror}. {_GO_ON}"
        ) from None
    if hashlib.sha256(file).hexdigest() != picture.digest:
        raise InputError(f"{place} changed while pretune was running. {_GO_ON}")
    return file
