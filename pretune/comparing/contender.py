"""From what the user typed to one side of a comparison."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from pretune.decision.search import Search
from pretune.errors import InputError, bullets
from pretune.paths import user_path
from pretune.results import PROMPT_FILE
from pretune.store.folder import MANIFEST_FILE, RECORD_FILE, SearchFolder
from pretune.store.run import Run, label, subject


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
        return {
            run.draw: run
            for run in search.current
            if (run.role, run.source, run.state) == (winner.role, winner.source, "complete")
            and run.draw is not None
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
        from pretune.inference.locating import load_saved  # which imports torch, as only scoring needs to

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
