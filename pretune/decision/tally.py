"""How many runs a start keeps, takes, redoes and adds. `check` and `search` both say this one count."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

from pretune.decision.cells import Cell, by_arm
from pretune.decision.plan import Stage, owed
from pretune.decision.reuse import Donors, Origin
from pretune.decision.search import Search
from pretune.errors import some
from pretune.parts.core.identities import in_words
from pretune.parts.core.parameter import Configuration
from pretune.parts.core.registry import is_own, without_idle_switches
from pretune.store.run import Run


@dataclass(frozen=True)
class Tally:
    """What a start finds to do. A run counts once for each data set. Zero-shot, probes and ensembles do not count."""

    kept: int
    """The runs that the folder already has, or that equal one which is trained before them."""
    taken: int
    """The runs that come from the folders in `reuse`."""
    redone: int
    """The runs that are trained again, since code that they used has changed."""
    new: int
    """The other runs that are trained."""
    failed: int
    """The runs that failed earlier. Each is tried again only once its folder is deleted."""
    is_exact: bool
    """If not, some of the runs depend on results that are still to come, so the last counts are estimates."""
    changed: list[str]
    """The plugins and the passed parts whose changes make runs to be redone."""

    def __str__(self) -> str:
        taken = f", {self.taken:,} taken from other folders" if self.taken else ""
        new = f"{self.new:,}" if self.is_exact else f"about {self.new:,}"
        text = f"Runs, counted on each data set: {self.kept:,} kept{taken}, {self.redone:,} redone, {new} new."
        if self.changed:
            text += f" The code of {some([*map(in_words, self.changed)])} has changed."
        return text + (f" To try the {self.failed:,} that failed again, delete their folders." if self.failed else "")


def tally_of(search: Search, donors: Donors) -> Tally:
    count = _Count(search, donors)
    search = count.after_taking_candidates()
    stages = owed(search)
    for stage in stages:
        count.add_stage(stage)
    count.add_candidates(search)
    open_cells = [cell for cell in search.cells if cell.open]
    for cell in open_cells:
        count.add_open_cell(cell)
    follows_leaders = any(stage.role in ("refit", "confirmation") for stage in stages[1:])
    is_exact = not (open_cells or follows_leaders or search.settings.is_timed)
    kept, taken, redone, new, failed = (count.runs[key] for key in ("kept", "taken", "redone", "new", "failed"))
    return Tally(kept, taken, redone, new, failed, is_exact, sorted(count.changed))


class _Count:
    """Begins with the runs that have ended, and is then told of those that are owed."""

    def __init__(self, search: Search, donors: Donors) -> None:
        self._search, self._manifest, self._donors, self._stale = search, search.manifest, donors, _Stale(search)
        self._coming: set[str] = set()
        self.runs, self.changed = Counter[str](), set[str]()
        for run in filter(_is_counted, search.current):
            if run.state != "running":
                self.runs["failed" if run.state == "failed" else "kept"] += len(self._manifest.datasets_of(run))

    def after_taking_candidates(self) -> Search:
        runs = [*self._search.runs]
        for run, origins in self._donors.candidates():
            theirs = next(iter(origins.values())).run
            runs.append(replace(run, state=theirs.state, results=theirs.results))
            self.runs["taken"] += len(origins)
        return self._search.with_runs(sorted(runs, key=lambda run: run.key))

    def add_stage(self, stage: Stage) -> None:
        for run in filter(_is_counted, stage.runs):
            origins = self._donors.origins(run)
            keys = self._donors.keys_of(run) if run.row and run.role == "trial" else {}
            for name in self._manifest.datasets_of(run):
                if keys.get(name) in self._coming:
                    self.runs["kept"] += 1
                else:
                    self._add(run, name, origins)
            self._coming.update(keys.values())
        if not self._manifest.rows and stage.role != "ensemble":
            for name in self._manifest.datasets * stage.open:
                self._add(Run(stage.role, -1, {}, 0), name, {}, is_open=True)

    def add_candidates(self, search: Search) -> None:
        """Add those that are not proposed yet."""
        candidates = by_arm(search.runs)
        for each in self._manifest.searches:
            datasets = [each.only] if each.only else self._manifest.datasets
            for name in datasets * (each.size - len(candidates[each.arm])):
                self._add(Run("candidate", -1, {}, 0, arm=each.arm), name, {}, is_open=True)

    def add_open_cell(self, cell: Cell) -> None:
        """Its configurations are known on the data sets whose searches have ended."""
        known = {name: each for name, each in cell.configurations.items() if name not in cell.open}
        origins = self._donors.origins(replace(cell, configurations=known).run) if known else {}
        run = Run("trial", -1, {}, 0, shots=cell.draw.shots, draw=cell.draw.seed, row=cell.row.name)
        for name in self._manifest.datasets:
            self._add(run, name, origins if name in known else {})

    def _add(self, run: Run, dataset: str, origins: Mapping[str, Origin], *, is_open: bool = False) -> None:
        if dataset in origins:
            self.runs["kept" if origins[dataset].is_own else "taken"] += 1
            return
        owners = self._stale.replaced_by(run, dataset, is_open=is_open)
        self.runs["redone" if owners else "new"] += 1
        self.changed.update(owners)


def _is_counted(run: Run) -> bool:
    return run.is_trained and (run.role, run.params["method"]) != ("baseline", "zeroshot")


class _Stale:
    """The runs whose code has changed. Each is replaced once on each data set."""

    def __init__(self, search: Search) -> None:
        self._owners = defaultdict[Hashable, list[list[str]]](list)
        for run in search.outdated:
            if owners := search.manifest.changed_code(run):
                for name in search.manifest.datasets_of(run):
                    self._owners[_place(run, name, is_open=False)] = [owners]
                    if run.proposer or run.sources:
                        self._owners[_place(run, name, is_open=True)].append(owners)

    def replaced_by(self, run: Run, dataset: str, *, is_open: bool) -> list[str]:
        """Return the code that has changed under the run which this one takes the place of, if there is one."""
        waiting = self._owners[_place(run, dataset, is_open=is_open)]
        if not waiting:
            return []
        return waiting.pop() if is_open else waiting[0]


def _place(run: Run, dataset: str, *, is_open: bool) -> Hashable:
    """A mended plugin may have other parameters, so those do not count."""
    if is_open:
        return run.role, run.arm, dataset
    params = without_idle_switches(run.params_on(dataset))
    own = [*filter(is_own, params)]
    return run.role, run.drawn, dataset, run.row or (Configuration.of(params, but=own), bool(own))
