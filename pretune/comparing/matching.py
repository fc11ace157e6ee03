"""The test images that two sides have in common, if scores on them can be compared at all."""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass

import numpy as np

from pretune.comparing.sittings import SideTest
from pretune.data.classes import plain
from pretune.data.listing import Listing
from pretune.decision.comparison import Paired
from pretune.errors import InputError, some
from pretune.results import Predictions

_SCORE_BOTH = "Score both on the same classes and halves: --data D --set base_classes=half"


@dataclass(frozen=True)
class Match:
    """Two sides' tests, and the images on which they are paired."""

    a: SideTest
    b: SideTest
    places: list[tuple[int, int]]
    """Each image's place in the two listings."""

    def paired(self) -> Paired:
        """The sides may number the classes differently, so a right answer gets the first's label."""
        labels = np.array(self.listing.labels)

        def of(side: SideTest, places: list[int]) -> Iterator[Predictions]:
            own = np.array(side.listing.labels)[places]
            for each in side.predictions(places):
                among_all = None if each.among_all is None else np.where(each.among_all == own, labels, -1)
                yield Predictions(np.where(each.predicted == own, labels, -1), among_all)

        ours, theirs = map(list, zip(*self.places, strict=True))
        return Paired(self.listing, [*of(self.a, ours)], [*of(self.b, theirs)])

    @property
    def listing(self) -> Listing:
        whole = self.a.listing
        images = [whole.images[at] for at, _ in self.places]
        labels = [whole.labels[at] for at, _ in self.places]
        groups = [*map(whole.test_groups.__getitem__, (at for at, _ in self.places))]
        return Listing(whole.classes, whole.base_count, images, labels, groups=groups)


def match(a: SideTest, b: SideTest, namesakes: Callable[[], Set[str]], note: Callable[[str], None]) -> Match:
    """`namesakes` gives the names under which the two have different pictures."""
    in_b = {name: at for at, name in enumerate(b.listing.images)}
    places = [(at, in_b[name]) for at, name in enumerate(a.listing.images) if name in in_b]
    if not places:
        raise InputError(
            f"{a.name} and {b.name} have no test image in common, going by their paths. "
            "Score both on one set of images that neither has trained on: --data D"
        )
    counterparts = _counterparts(a, b, places, note)
    _check_halves(a, b, counterparts)
    _note_unshared(a, b, note)

    def without(names: Set[str], why: str, remedy: str) -> list[tuple[int, int]]:
        kept = [pair for pair in places if a.listing.images[pair[0]] not in names]
        if not kept:
            raise InputError(f"All {len(places):,} common test images {why}. {remedy}")
        if len(kept) < len(places):
            note(f"Of {len(places):,} common test images, {len(places) - len(kept):,} {why}, and are left out.")
        return kept

    one_set = "Score both on one set of images: --data D"
    places = without(namesakes(), "share only their names, and show different pictures", one_set)
    labels = ((a.listing.images[ours], a.listing.labels[ours], b.listing.labels[theirs]) for ours, theirs in places)
    relabelled = {name for name, ours, theirs in labels if counterparts[ours] != theirs}
    places = without(relabelled, "have another class on each side", one_set)
    for side in (a, b):
        remedy = "Give other images as --data. Without --data, searches are compared on their held-out test images."
        places = without(side.seen, f"were trained or validated on by {side.name}", remedy)
    return Match(a, b, places)


def _counterparts(
    a: SideTest, b: SideTest, places: list[tuple[int, int]], note: Callable[[str], None]
) -> dict[int, int]:
    """Return the second side's class for each of the first's: by name, or else by the images that the two share."""
    ours, theirs = ([*map(plain, side.listing.classes)] for side in (a, b))
    if ours == theirs:
        return {label: label for label in range(len(ours))}
    in_b = {name: label for label, name in enumerate(theirs)}
    if sorted(ours) == sorted(in_b):
        return {label: in_b[name] for label, name in enumerate(ours)}
    pairs = {(a.listing.labels[first], b.listing.labels[second]) for first, second in places}
    is_one_to_one = len(pairs) == len(dict(pairs)) == len({*dict(pairs).values()})
    if len(ours) == len(theirs) and is_one_to_one:
        note("The two have different words for the classes, which are matched by their images.")
        return dict(pairs)
    odd = sorted({*ours} ^ {*theirs})
    raise InputError(
        f"{a.name} has {len(ours):,} classes and {b.name} has {len(theirs):,}, and only one of them has {some(odd)}. "
        f"Accuracies among different names do not compare. {_SCORE_BOTH}"
    )


def _check_halves(a: SideTest, b: SideTest, counterparts: dict[int, int]) -> None:
    first, second = a.listing, b.listing
    moved = [
        first.classes[ours]
        for ours, theirs in counterparts.items()
        if (ours < first.base_count) != (theirs < second.base_count)
    ]
    if moved or first.base_count != second.base_count:
        which = f" These are base on one side and new on the other: {some(moved)}." if moved else ""
        raise InputError(
            f"{a.name} and {b.name} have different base classes, so their scores do not compare.{which} {_SCORE_BOTH}"
        )


def _note_unshared(a: SideTest, b: SideTest, note: Callable[[str], None]) -> None:
    for side, other in ((a, b), (b, a)):
        own = {*side.listing.images} - {*other.listing.images}
        if not own:
            continue
        text = (
            f"Of the {len(side.listing.images):,} test images of {side.name}, {len(own):,} are not among those of "
            f"{other.name}, and are left out."
        )
        if seen := len(own & other.seen):
            note(f"{text} {other.name} trained or validated on {seen:,} of them.")
        else:
            note(f"{text} {other.name} may have trained or validated on them.")
