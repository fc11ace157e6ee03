"""Going back to a search's images. Its folder has their names and one hash of them all, but not what each shows."""

from pretune.comparing.sittings import StoredTest
from pretune.data.selection import Selection
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.observer import Observer
from pretune.search.selecting import drawn_again

# With the classes and the draw, these decide which images a fingerprint covers.
_SELECTING = ("val_shots", "test_shots", "protocol", "grouping", "pixels", "skip_broken")


def source_of(search: Search, dataset: str) -> str:
    return search.settings.sources[search.manifest.datasets.index(dataset)]


def draws_from(source: str, search: Search, dataset: str, observer: Observer) -> list[Selection]:
    """Return all the draws that the search made of a data set, or none if `source` does not hold that data."""
    draws = dict.fromkeys([*search.settings.draws, *(run.drawn for run in search.runs)])
    observer.stage(f"Looking for the images of {search.name} in {source}")
    try:
        return drawn_again(search, dataset, source, [*draws])
    except (InputError, OSError):
        return []


def namesakes(a: StoredTest, b: StoredTest, observer: Observer) -> set[str]:
    """Return the names of the test images that show different pictures in two searches.

    No image is read if the folders show that the data is the same, or that it came from one place and nothing changed.
    """
    ours, theirs = a.search.manifest, b.search.manifest
    if {*ours.draws.values()} & {*theirs.draws.values()} or _fingerprints(a) & _fingerprints(b):
        return set()
    sources = [source_of(side.search, side.dataset) for side in (a, b)]
    are_published = ours.provenance.published_split and theirs.provenance.published_split
    has_changed = _would_have_one_fingerprint(a, b)
    if (sources[0] == sources[1] or are_published) and not has_changed:
        return set()

    found = [
        draws_from(source, side.search, side.dataset, observer) for source, side in zip(sources, (a, b), strict=True)
    ]
    if all(found):
        first, second = ({each.example.name: each.pixels for each in draws[0].test} for draws in found)
        return {name for name in first.keys() & second.keys() if first[name] != second[name]}
    lost = " and ".join(dict.fromkeys(source for source, draws in zip(sources, found, strict=True) if not draws))
    if has_changed:
        raise InputError(
            f"{a.name} and {b.name} have file names in common, but not the same data. Which test images differ cannot "
            f"be told, since a search's images are no longer at {lost}. Score both on one set of images: --data D"
        )
    observer.note(
        f"The searches read their images from different places, and they are no longer at {lost}. So test images are "
        "taken to be the same if their names and classes are. To be sure, score both on one set of images: --data D"
    )
    return set()


def _fingerprints(side: StoredTest) -> set[str]:
    return {*side.search.manifest.fingerprints.get(side.dataset, {}).values()}


def _would_have_one_fingerprint(a: StoredTest, b: StoredTest) -> bool:
    """Tell whether two searches would have drawn the very same images from the same data."""

    def terms(side: StoredTest) -> list[object]:
        search, listing = side.search, side.listing
        settings = [getattr(search.settings, name) for name in _SELECTING]
        return [
            *settings,
            bool(listing.pool),
            search.settings.draws[0],
            listing.classes,
            listing.base_count,
            listing.pixel_range,
        ]

    return terms(a) == terms(b) and all(map(_fingerprints, (a, b)))
