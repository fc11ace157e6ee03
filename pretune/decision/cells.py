"""The cells that a table's rows ask for, and which of a folder's runs are those cells or their searches' candidates."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

from pretune.config.rows import ByData, TableRow
from pretune.data.draw import Draw
from pretune.parts.core.parameter import AUTO, Configuration
from pretune.store.manifest import Manifest
from pretune.store.run import Run, ranked


@dataclass(frozen=True)
class Cell:
    """One row on one draw, over all the data sets."""

    row: TableRow
    draw: Draw
    configurations: ByData
    """Those that are known so far. A search gives its best candidate's."""
    open: list[str]
    """The data sets whose searches have not ended."""
    is_whole: bool

    @property
    def run(self) -> Run:
        """The run that it wants, which has no number yet. Folds could choose only what is `auto`."""
        first, *others = every = self.configurations.values()
        by_data = self.configurations if any(each != first for each in others) else {}
        chooses = any(AUTO in params.values() for params in every)
        shots, seed = self.draw
        return Run(
            "trial",
            -1,
            first,
            seed,
            shots=shots,
            draw=seed,
            row=self.row.name,
            by_data=by_data,
            skips_folds=not chooses,
        )


def cells_of(manifest: Manifest, draws: list[Draw], runs: Iterable[Run]) -> Iterator[Cell]:
    candidates = by_arm(runs)
    for draw in draws:
        for row in manifest.rows:
            configurations, unsettled = dict(row.configurations), []
            for search in (search for search in row.searches if search.shots == draw.shots):
                own, datasets = candidates[search.arm], [search.only] if search.only else manifest.datasets
                for best in ranked(own, "candidate")[:1]:
                    configurations |= {name: best.params_on(name) for name in datasets}
                if sum(run.state != "running" for run in own) < search.size:
                    unsettled += datasets
            yield Cell(row, draw, configurations, unsettled, len(configurations) == len(manifest.datasets))


def by_arm(runs: Iterable[Run]) -> defaultdict[str | None, list[Run]]:
    candidates = defaultdict[str | None, list[Run]](list)
    for run in runs:
        if run.role == "candidate":
            candidates[run.arm].append(run)
    return candidates


def asked_for(manifest: Manifest, draws: list[Draw], runs: list[Run]) -> list[Run]:
    """Return the runs that the rows still ask for, under their rows' present names.

    A search that has had more than today's budget keeps only its first candidates, so that the rows are even.
    """
    stored, kept = by_arm(runs), dict[Hashable, Run]()
    for row in manifest.rows:
        for search in row.searches:
            kept = {run.key: replace(run, row=row.name) for run in _unbroken(stored[search.arm])[: search.size]} | kept
    trials = by_identity(runs, manifest.datasets)
    for cell in [*cells_of(manifest, draws, kept.values())]:
        if cell.is_whole and (run := trials.get(identity_of(cell.run, manifest.datasets))):
            kept.setdefault(run.key, replace(run, row=cell.row.name))
    return sorted(kept.values(), key=lambda run: run.key)


def _unbroken(candidates: list[Run]) -> list[Run]:
    """Each was proposed and pruned by the earlier ones. So those after a superseded one are superseded too."""
    chain: list[Run] = []
    for run in candidates:
        if run.turn == len(chain):
            chain.append(run)
    return chain


def by_identity(runs: Iterable[Run], datasets: list[str]) -> dict[Hashable, Run]:
    """Of equal trials, the first that has ended stands."""
    trials = sorted((run for run in runs if run.role == "trial"), key=lambda run: (run.state == "running", run.number))
    return {identity_of(run, datasets): run for run in reversed(trials)}


def identity_of(run: Run, datasets: list[str]) -> Hashable:
    """Return what makes two runs that count the same one. Zero-shot sees no shots, and so no augmentation."""
    if run.role == "trial":
        return run.role, run.drawn, tuple(Configuration.trained_by(run.params_on(name)) for name in datasets)
    idle = ["augment", "views"] if run.params["method"] == "zeroshot" else []
    return run.role, None if run.role == "baseline" else run.drawn, Configuration.of(run.params, but=idle), *run.sources
