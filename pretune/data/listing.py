"""What a search keeps of a data set: the names, classes and groups of the images that its runs are scored on."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from pretune.data.dataset import Placement
from pretune.data.pixel_range import PixelRules, PixelScale
from pretune.errors import some
from pretune.migrate import FORMAT_VERSION

if TYPE_CHECKING:
    from pretune.data.inspection import Picture
    from pretune.data.selection import Selection

DIGITS = 12  # of each hash in `Listing.contents`


@dataclass(frozen=True)
class Listing:
    """A data set's classes and test images, in the order of the runs' predictions."""

    classes: list[str]
    base_count: int
    images: list[str]
    """Paths from the data's image folder."""
    labels: list[int]
    pixel_range: PixelScale = None
    pool: list[str] = field(default_factory=list)
    """The images that are cross-validated, if any."""
    pool_labels: list[int] = field(default_factory=list)
    contents: dict[str, str] = field(default_factory=dict, compare=False)
    """The start of the hash of each image that any draw uses, by path, to name those that change."""
    groups: list[int] = field(default_factory=list, compare=False)
    """The number of each test image's group. Without these, each image is on its own."""
    pool_groups: list[int] = field(default_factory=list, compare=False)
    placement: Placement = field(default_factory=Placement, compare=False)
    format_version: int = field(default=FORMAT_VERSION, compare=False)

    @classmethod
    def of(cls, selection: "Selection", *other_draws: "Selection") -> Self:
        from pretune.data.selection import group_numbers  # which reading a listing should not wait for

        classes, pool = selection.classes, selection.shots if selection.dataset.pooled else []
        contents = {name: digest for each in (selection, *other_draws) for name, digest in _contents(each).items()}
        groups = group_numbers([*pool, *selection.test])
        return cls(
            classes.names,
            classes.base_count,
            *_listed(selection.test),
            selection.pixels.pixel_range,
            *_listed(pool),
            contents,
            groups[len(pool) :],
            groups[: len(pool)],
            selection.dataset.placement,
        )

    @property
    def pixels(self) -> PixelRules:
        return PixelRules(self.pixel_range)

    @property
    def test_groups(self) -> list[int]:
        return self.groups or [*range(len(self.labels))]

    @property
    def with_pool(self) -> Self:
        """It, as if its cross-validated images and then its test images were the ones that are scored."""
        images, labels = [*self.pool, *self.images], [*self.pool_labels, *self.labels]
        return replace(self, images=images, labels=labels, groups=[*self.pool_groups, *self.groups])

    @property
    def only_pool(self) -> Self:
        return replace(self, images=self.pool, labels=self.pool_labels, groups=self.pool_groups)

    def has_images_of(self, selection: "Selection") -> bool:
        others = Listing.of(selection)
        same_files = not self.contents or others.contents.items() <= self.contents.items()
        return same_files and (others.images, others.pool) == (self.images, self.pool)


def image_changes(old: Listing, new: Listing) -> Iterator[str]:
    """Say which images are not what they were. Without `contents`, only the test images' names can tell."""
    before = old.contents or dict.fromkeys(old.images, "")
    now = new.contents if old.contents else dict.fromkeys(new.images, "")
    if changed := [name for name, content in before.items() if now.get(name, content) != content]:
        yield f"these images have changed: {some(changed, 10)}"
        return
    if old.classes != new.classes:
        yield (
            f"the classes were {some(old.classes, 10)}, and are now {some(new.classes, 10)}. If only the reading of "
            "the data has changed, the settings layout and columns can restore the old one"
        )
    if gone := [name for name in before if name not in now]:
        yield f"these images are gone, or are no longer drawn: {some(gone, 10)}"
    if added := [name for name in now if name not in before]:
        yield f"these are new, or newly drawn: {some(added, 10)}"
    if old.images != new.images and not (gone or added):
        yield f"the test images differ, as in {some(sorted({*old.images} ^ {*new.images}) or new.images, 3)}"


def _contents(selection: "Selection") -> dict[str, str]:
    labelled = {each.example.name: each.digest[:DIGITS] for each in (*selection.shots, *selection.val, *selection.test)}
    return labelled | {f"{each.example.name} (unlabelled)": each.digest[:DIGITS] for each in selection.unlabelled}


def _listed(pictures: "list[Picture]") -> tuple[list[str], list[int]]:
    return [picture.example.name for picture in pictures], [picture.example.label for picture in pictures]
