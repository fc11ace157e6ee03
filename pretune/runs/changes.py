"""Which images are not what a search began with."""

from collections.abc import Iterator

from pretune.errors import some
from pretune.runs.records import Listing


def image_changes(old: Listing, new: Listing) -> Iterator[str]:
    """A listing of format 1 knows only the names of its test images."""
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
