"""Going back to a search's images. Its folder has their names and one hash of them all, but not what each shows."""

from dataclasses import replace

from pretune.comparing.sittings import StoredSitting
from pretune.config.spec import Spec
from pretune.data.selection import Selection
from pretune.errors import InputError
from pretune.runs.decision.confirmation import seeds_begun
from pretune.runs.observer import Observer
from pretune.runs.records import Listing
from pretune.runs.stored import StoredSearch
from pretune.search.selecting import select_all

# With the classes and the draw, these decide which images a fingerprint covers.
_SELECTING = ("val_shots", "test_shots", "protocol", "cross_validates", "grouping", "pixels", "skip_broken")


def source_of(search: StoredSearch, dataset: str) -> str:
    return search.settings.sources[search.manifest.datasets.index(dataset)]


def draws_from(source: str, search: StoredSearch, dataset: str, observer: Observer) -> list[Selection]:
    """Return all the draws that the search made of a data set, or none if `source` does not hold that data."""
    manifest = search.manifest
    seeds = seeds_begun(search.records)  # whatever confirmation the latest start asked for
    settings = replace(search.settings, data=source, confirm=bool(seeds), confirm_seeds=seeds)
    spec = Spec(search.name, settings, search.space, [], frozenset(), True, manifest.edition)
    observer.stage(f"Looking for the images of {search.name} in {source}")
    try:
        [drawn] = select_all(spec, Observer(), [search.listings.get(dataset)]).values()
    except (InputError, OSError):
        return []
    first = drawn[settings.draws[0]]
    if manifest.datasets[1:]:  # which share one fingerprint
        listing = search.listings.get(dataset)
        is_same = Listing.of(first) == listing
    else:
        is_same = first.fingerprint() in {manifest.data_fingerprint, *manifest.draws.values()}
    return [*drawn.values()] if is_same else []


def namesakes(a: StoredSitting, b: StoredSitting, observer: Observer) -> set[str]:
    """Return the names of the test images that show different pictures in two searches.

    No image is read if the folders show that the data is the same, or that it came from one place and nothing changed.
    """
    ours, theirs = a.search.manifest, b.search.manifest
    if {ours.data_fingerprint, *ours.draws.values()} & {theirs.data_fingerprint, *theirs.draws.values()}:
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


def _would_have_one_fingerprint(a: StoredSitting, b: StoredSitting) -> bool:
    """Tell whether two searches would have drawn the very same images from the same data."""

    def terms(side: StoredSitting) -> list[object]:
        search, listing = side.search, side.listing
        settings = [getattr(search.settings, name) for name in _SELECTING]
        return [*settings, search.settings.draws[0], listing.classes, listing.base_count, listing.pixel_range]

    return terms(a) == terms(b) and not any(side.search.manifest.datasets[1:] for side in (a, b))
