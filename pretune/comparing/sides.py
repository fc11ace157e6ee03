"""The two sides of a comparison: what the user typed, the tests that they had, and their common images."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from pretune.data.classes import plain
from pretune.data.listing import Listing
from pretune.data.selection import Selection
from pretune.decision.comparison import Paired
from pretune.decision.search import Search
from pretune.errors import InputError, bullets, some
from pretune.observer import Observer
from pretune.paths import user_path
from pretune.results import PROMPT_FILE, Predictions
from pretune.search.selecting import drawn_again
from pretune.store.folder import MANIFEST_FILE, RECORD_FILE, SearchFolder
from pretune.store.run import Run, label, subject

# With the classes and the draw, these decide which images a fingerprint covers.
_SELECTING = ("val_shots", "test_shots", "protocol", "grouping", "pixels", "skip_broken")

_SCORE_BOTH = "Score both on the same classes and halves: --data D --set base_classes=half"


@dataclass(frozen=True)
class ComparedModel:
    """A search's winner, one of a search's runs, or a prompt that belongs to no search."""

    name: str
    """As it was typed."""
    path: Path
    search: Search | None = None
    runs: list[Run] = field(default_factory=list)
    """Those that are compared: one, or one for each seed."""
    datasets: list[str] = field(default_factory=list)
    is_winner: bool = False

    @classmethod
    def find(cls, typed: str, note: Callable[[str], None]) -> Self:
        path = user_path(typed)
        if not path.exists():
            raise InputError(f"There is nothing at {path}. Give a search's folder, a run's folder or a prompt file.")
        if path.is_dir() and SearchFolder.latest(path).manifest():
            search = Search.open(path).with_a_winner(note)
            return cls(typed, path, search, [search.required_winner()], search.manifest.datasets, is_winner=True)
        folder = path.parent if path.name == PROMPT_FILE else path
        if (owner := _search_above(folder)) and (found := _run_in(folder, owner)):
            run, datasets = found
            if run.result is None:
                state = "has not ended" if run.state == "running" else "failed"
                raise InputError(f"The run in {typed} {state}, and so has no prompt. Give one that has ended well.")
            return cls(typed, path, owner, [run], datasets)
        if path.is_dir() and not (path / PROMPT_FILE).is_file():
            raise InputError(
                f"{path} holds neither a search nor a {PROMPT_FILE}. Give the folder of a search or a run."
            )
        return cls(typed, path)

    @property
    def subject(self) -> str | None:
        """What its search calls it."""
        if not self.runs:
            return None
        return subject(self.runs[0]) if self.runs[1:] else label(self.runs[0])

    @property
    def seeds(self) -> dict[int, Run]:
        """The complete runs of a winner's configuration by seed, if its search's verdict rests on several."""
        search = self.search
        if not (search and self.is_winner and search.verdict and search.verdict.confirmed):
            return {}
        winner = self.runs[0]
        if winner.role == "ensemble":
            return {}
        return {
            run.draw: run
            for run in search.current
            if (run.role, run.source, run.state) == (winner.role, winner.source, "complete")
            and run.params == winner.params
        }

    @property
    def has_predictions(self) -> bool:
        search = self.search
        return search is not None and all(
            name in search.listings and search.folder.predictions(run, name) is not None
            for run in self.runs
            for name in self.datasets
        )

    def precisions(self) -> set[str]:
        """Return those that its runs were trained and scored in, as far as they are known."""
        if self.search:
            return {run.precision for run in self.runs if run.precision}
        from pretune.inference.locating import load_saved

        return {precision for path in self.prompt_paths() if (precision := load_saved(path).precisions.text)}

    def prompt_paths(self) -> list[Path]:
        """Return a file for each of its runs."""
        if not self.search:
            return [self.path / PROMPT_FILE if self.path.is_dir() else self.path]
        folder = self.search.folder
        if self.datasets[1:]:
            each = [str(folder.folder_of(self.runs[0], name)) for name in self.datasets]
            raise InputError(f"{self.name} has a prompt for each data set. With --data, give one:{bullets(each)}")
        paths = [path for run in self.runs if (path := folder.prompt_path(run, self.datasets[0]))]
        if not paths:
            raise InputError(f"{self.name} is a linear probe, which keeps no prompt. Compare it without --data.")
        return paths


def on_equal_seeds(
    a: ComparedModel, b: ComparedModel, note: Callable[[str], None]
) -> tuple[ComparedModel, ComparedModel]:
    """Return both with a run for each seed, if both have several. Otherwise each keeps its one prompt."""
    ours, theirs = a.seeds, b.seeds
    count = min(len(ours), len(theirs))
    if count < 2:
        for side, other in ((a, b), (b, a)):
            if len(side.seeds) > 1:
                note(
                    f"{side.name} has {len(side.seeds)} seeds and {other.name} has one, so only its best prompt is "
                    "compared, which had the highest validation score of them. Two confirmed searches compare by seed."
                )
        return a, b
    common = sorted(ours.keys() & theirs.keys())
    if len(common) < count:
        note("The searches have different seeds, so runs that are paired may have had different shots.")
    if len(ours) != len(theirs):
        note(f"{a.name} has {len(ours)} seeds and {b.name} has {len(theirs)}, so {count} of each are compared.")

    def paired(runs: dict[int, Run]) -> list[Run]:
        return [runs[seed] for seed in [*common, *sorted(runs.keys() - {*common})][:count]]

    return replace(a, runs=paired(ours)), replace(b, runs=paired(theirs))


def _search_above(folder: Path) -> Search | None:
    """Return the round that a run's folder, or one of its data sets', lies in."""
    run = next((each for each in (folder, folder.parent) if (each / RECORD_FILE).is_file()), None)
    if run is None or not (run.parent.parent / MANIFEST_FILE).is_file():
        return None
    top = run.parent.parent
    manifest = SearchFolder(top).manifest()
    assert manifest
    place = SearchFolder(top.parent.parent, manifest.round) if manifest.round > 1 else SearchFolder(top)
    return Search.of(place, manifest)


def _run_in(folder: Path, search: Search) -> tuple[Run, list[str]] | None:
    for run in search.runs:
        if folder == search.folder.folder_of(run):
            return run, search.manifest.datasets
        if folder.name in run.datasets and folder == search.folder.folder_of(run, folder.name):
            return run, [folder.name]
    return None


class SideTest(ABC):
    """The images that a side can be judged on, which are known before its answers are."""

    def __init__(self, name: str, listing: Listing, backbone: str, select_on: str, seen: Set[str]) -> None:
        """`backbone` is a fingerprint, and `seen` names the images that it is known to have trained or validated on."""
        self.name, self.listing, self.backbone, self.select_on, self.seen = name, listing, backbone, select_on, seen

    @abstractmethod
    def predictions(self, places: list[int]) -> list[Predictions]:
        """Return each run's, on the images at these places of the listing."""


class StoredTest(SideTest):
    """The test that a search gave its runs. It needs no model and no image."""

    def __init__(self, side: ComparedModel, dataset: str) -> None:
        assert side.search
        self.search, self.dataset, self._runs = side.search, dataset, side.runs
        listing, manifest = self.search.listings[dataset], self.search.manifest
        backbone = manifest.backbones.get(side.runs[0].params.get("backbone", ""), manifest.backbone_fingerprint)
        super().__init__(side.name, listing, backbone, self.search.settings.select_on, {*listing.pool})

    def predictions(self, places: list[int]) -> list[Predictions]:
        folder, count, found = self.search.folder, len(self.listing.labels), []
        for run in self._runs:
            stored = folder.predictions(run, self.dataset)
            assert stored
            if any(each is not None and each.shape != (count,) for each in (stored.predicted, stored.among_all)):
                raise InputError(
                    f"The predictions in {folder.folder_of(run, self.dataset)} are not those of the search's "
                    f"{count:,} test images. Restore them, or score the prompts again with --data."
                )
            found.append(stored.take(places))
        return found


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
        first, second = ({each.example.name: {each.pixels, each.digest} for each in draws[0].test} for draws in found)
        return {name for name in first.keys() & second.keys() if first[name].isdisjoint(second[name])}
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
