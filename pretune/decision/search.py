"""A search as its folder tells it, finished or not. Reading one needs neither its data, nor its model, nor MLflow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Self

from pretune.config.definition import Definition
from pretune.config.settings import Settings
from pretune.config.space import Space
from pretune.data.listing import Listing
from pretune.decision import groups
from pretune.decision.budget import Budget
from pretune.decision.cells import Cell, asked_for, cells_of
from pretune.decision.groups import GroupSummary, is_among, leaders_of, members_of, summary_of
from pretune.decision.quality import Quality, Review
from pretune.decision.verdict import Verdict, can_be_beaten, ensemble_verdict, in_order, standing_trial, verdict_of
from pretune.errors import InputError, some
from pretune.parts.core.parameter import TRAINED
from pretune.parts.core.registry import BUILT_IN, Registry
from pretune.store.folder import MANIFEST_FILE, SearchFolder
from pretune.store.manifest import Manifest
from pretune.store.run import MEMBER, Run, ended_trials, fitted, member_basis, ranked


@dataclass(frozen=True)
class Search:
    """A search's definition and runs at one moment, and what follows from them: its leaders, verdict and winner."""

    folder: SearchFolder
    manifest: Manifest
    runs: list[Run]
    """Those that count, by role and number, the running ones included."""
    outdated: Sequence[Run] = ()
    """Those that are superseded, as when their code has changed. They keep their numbers, and are in no table."""
    registry: Registry = BUILT_IN
    """Only whoever trains has run the plugins, and has theirs."""
    is_a_search: bool = True
    """Otherwise it is one training, whose configuration is its only cell."""
    damaged: Sequence[Path] = ()
    """The folders of the runs whose records cannot be read."""

    @classmethod
    def of(cls, folder: SearchFolder, manifest: Manifest, registry: Registry = BUILT_IN) -> Self:
        damaged: list[Path] = []
        runs = folder.runs(manifest, damaged.append)
        return cls(folder, manifest, [], registry=registry, damaged=damaged).sorting(runs)

    def sorting(self, runs: list[Run]) -> Self:
        """Return it with those of the runs that count, and with the others as outdated."""
        counted = [*filter(self.manifest.counts, runs)]
        basis = member_basis(run for run in counted if run.state == "complete").items()
        # An ensemble's prompt holds its members, and so outlives their records.
        lost = {f"{MEMBER}{run.parent.name.removesuffix('s')}/{int(run.name)}" for run in self.damaged}
        counted = [
            run
            for run in counted
            if all(each in basis or each[0] in lost for each in run.basis.items() if each[0].startswith(MEMBER))
        ]
        if self.manifest.rows:
            counted = asked_for(self.manifest, self.settings.draws, counted)
        keys = {run.key for run in counted}
        return replace(self, runs=counted, outdated=[run for run in runs if run.key not in keys])

    @classmethod
    def open(cls, path: Path) -> Self:
        """Return its latest round."""
        folder = SearchFolder.latest(path)
        if not (manifest := folder.manifest()):
            raise InputError(f"{path} holds no search: it has no {MANIFEST_FILE}. Give the output folder of a search.")
        return cls.of(folder, manifest)

    @property
    def name(self) -> str:
        return self.folder.path.name + (f", round {self.folder.round}" if self.folder.round > 1 else "")

    def with_a_winner(self, note: Callable[[str], None]) -> Self:
        """Return it, unless it is a round that has no winner yet, while an earlier one has."""
        for remark in self.damage_remarks:
            note(remark)
        for number in range(0 if self.winner else self.folder.round - 1, 0, -1):
            folder = replace(self.folder, round=number)
            if (manifest := folder.manifest()) and (earlier := self.of(folder, manifest)).winner:
                note(
                    f"Round {self.folder.round} has no winner yet, so this is the model of round {number}, which "
                    "knows nothing of the latest data. Run the search again to finish that round."
                )
                return earlier
        return self

    def with_runs(self, runs: list[Run]) -> Self:
        """Return it at a later moment, without reading its folder again. A row may have another best by then."""
        if self.manifest.searches:
            later = self.sorting(
                sorted({run.key: run for run in (*self.outdated, *runs)}.values(), key=lambda run: run.key)
            )
        else:
            later = replace(self, runs=runs)
        vars(later).update(definition=self.definition, listings=self.listings)
        return later

    def with_manifest(self, manifest: Manifest, listings: dict[str, Listing] | None = None) -> Self:
        """Return it as it is about to be saved."""
        later = replace(self, manifest=manifest)
        vars(later).update(listings=listings or self.listings)
        return later

    @cached_property
    def definition(self) -> Definition:
        """As of the latest start. Trials of earlier versions of the space may lie outside this one's."""
        return self.manifest.definition(self.registry)

    @property
    def settings(self) -> Settings:
        return self.definition.settings

    @property
    def space(self) -> Space:
        return self.definition.space

    @cached_property
    def current(self) -> list[Run]:
        """The runs, less those of defaults that an edit of the space has replaced."""
        return [run for run in self.runs if not self.manifest.is_superseded(run)]

    @cached_property
    def cells(self) -> list[Cell]:
        """Those of its rows."""
        return [*cells_of(self.manifest, self.settings.draws, self.runs)]

    @cached_property
    def planned(self) -> int:
        """How many trials there will be in the end. For a budget of time, that is an estimate."""
        if self.manifest.is_sampler_spent or self.is_settled:
            return sum(run.role == "trial" for run in self.runs)
        if self.settings.is_timed:
            return Budget(self.settings, self.space, self.runs).planned()
        return self.manifest.planned

    @cached_property
    def is_settled(self) -> bool:
        """Whether a classifier's heads leave nothing that its folds could resolve, so that no more trials run."""
        settings, trials = self.settings, [run for run in self.runs if run.role == "trial"]
        is_open = settings.confirm or settings.equal_budget or settings.is_grid or not settings.end_early
        if is_open or not (settings.validation.makes_classifier and self.listings):
            return False
        if any("epochs" in trial.params or trial.state == "running" for trial in trials):
            return False
        heads = takewhile(lambda given: not TRAINED.holds({"method": None} | given), settings.enqueue or [])
        have_run = all(any(given.items() <= trial.params.items() for trial in trials) for given in heads)
        if (len(trials) >= self.manifest.planned and not settings.time) or not have_run:
            return False
        return self.chosen is not None and not can_be_beaten(self.chosen, self.folder, self.listings)

    @cached_property
    def leaders(self) -> list[Run]:
        """The trials that a confirmation would rerun."""
        return leaders_of(self.runs, self.settings, self.space)

    @cached_property
    def members(self) -> list[Run]:
        """The trials that the winner is to average. After folds of the classes, their refits stand in for them."""
        return members_of(self.runs, self.settings, self.space)

    @cached_property
    def to_average(self) -> list[list[Run]]:
        """The members of each ensemble that it wants, as things stand."""
        best_runs = [*filter(None, (fitted(run, self.runs) for run in self.members))]
        reruns = self.confirmed[0].runs if self.settings.averages_reruns and self.confirmed else []
        return [members for members in (best_runs, reruns) if members[1:]]

    @cached_property
    def ensembles(self) -> list[Run]:
        """Those that it wants and has. Until it has that of today's best runs, the latest earlier one stands."""
        complete, found = sorted(ranked(self.runs, "ensemble"), key=lambda run: -run.number), []
        for members in self.to_average:
            keys, ended = [run.key for run in members], (run for run in self.runs if run.state != "running")
            if wanted := next((run for run in ended if run.role == "ensemble" and run.sources == keys), None):
                found += [wanted] if wanted.results else []
            elif members[0].role != "confirmation":
                found += [run for run in complete if not run.averages_seeds][:1]
        return found

    def sources_of(self, run: Run) -> list[Run]:
        by_key = {each.key: each for each in self.runs}
        return [by_key[key] for key in run.sources if key in by_key]

    @cached_property
    def listings(self) -> dict[str, Listing]:
        """By data set, in the order of `settings.sources`."""
        return {name: listing for name in self.manifest.datasets if (listing := self.folder.listing(name))}

    @property
    def best(self) -> Run | None:
        """The complete trial with the best validation score, unless nothing is to be chosen."""
        return next(iter(ranked(self.runs)), None) if self.settings.chooses else None

    @cached_property
    def chosen(self) -> Run | None:
        """The best trial. Of a classifier's, the first stands unless another beats it by more than noise."""
        if self.best and self.settings.validation.makes_classifier and len(self.settings.draws) == 1:
            return standing_trial(self.runs, self.folder, self.listings)
        return self.best

    @cached_property
    def answered_by(self) -> Run | None:
        """The run of a classifier whose held-out answers are reported: the winner, if it has the listed images."""
        if not (self.settings.validation.makes_classifier and (winner := self.winner)):
            return None
        first_draw = self.settings.draws[0].seed
        if winner.draw == first_draw or self.settings.shots == "all":
            return winner
        alike = (run for run in self.runs if run.draw == first_draw and run.state == "complete")
        return next((run for run in alike if run.params == winner.params), None)

    @cached_property
    def reviews(self) -> dict[str, Review]:
        """A classifier's, by data set."""
        run = self.answered_by
        return {name: Review(each, self.folder.held_out(run, name)) for name, each in self.listings.items() if run}

    @property
    def qualities(self) -> dict[str, Quality]:
        results = self.answered_by.results if self.answered_by else {}
        return {name: review.quality(results[name].fitted_images or 0) for name, review in self.reviews.items()}

    @cached_property
    def verdict(self) -> Verdict | None:
        if not self._groups:
            return None
        named, left_out = groups.titled(self._groups, self.settings), self._unconfirmed_leaders
        folder, listings, redrawn, objective = (
            self.folder,
            self.listings,
            self.manifest.redrawn or [],
            self.settings.objective,
        )
        ensembles = []
        for run in self.ensembles:
            singles = (
                named if run.averages_seeds else groups.unconfirmed(self.settings, self.current, ranked(self.runs)[:1])
            )
            ensembles.append(ensemble_verdict(run, self.sources_of(run), singles, folder, listings, redrawn, objective))
        return replace(
            verdict_of(named, folder, listings, redrawn, left_out, objective, self.val_metric), ensembles=ensembles
        )

    @property
    def winner(self) -> Run | None:
        """The run with the best prompt. An ensemble of seeds has seen more shots than were asked for, and so is not."""
        return next((run for run in self.ensembles if not run.averages_seeds), None) or self.single_winner

    @property
    def single_winner(self) -> Run | None:
        """The best configuration's best run on validation images."""
        if self._groups and (self.confirmed or len(self.settings.draws) > 1):
            return max(self._groups[0].runs, key=lambda run: run.result.objective if run.result else 0)
        return fitted(self.chosen, self.runs) if self.chosen else None

    @property
    def winning_trial(self) -> Run | None:
        """The trial that is the winner, or whose refit is. A rerun or an ensemble is neither."""
        winner = self.winner
        if winner and winner.role == "refit":
            return self.chosen
        return winner if winner and winner.role == "trial" else None

    def required_winner(self) -> Run:
        if winner := self.winner:
            return winner
        raise InputError(self.why_no_winner(str(self.folder.path)))

    def why_no_winner(self, name: str = "This search") -> str:
        if self.settings.rows:
            return f"{name} is a table of rows, and has no winner. 'pretune export --row NAME' gives a row's prompt."
        if not self.settings.chooses:
            kind = "a list of shots" if self.settings.validation.chooses else f"select_on: {self.settings.select_on}"
            return f"{name} is a grid with {kind}, and has no winner. Each cell's prompt is under trials."
        if self.is_all_ruled_out and len(ended_trials(self.runs)) >= self.planned:
            remedy = "Add cheaper choices to the space, or raise the limit in another --out."
            return f"Every trial is above max_gflops. {remedy}"
        if self.best and any(
            (each.role, each.source) == ("refit", self.best.number) and each.error for each in self.runs
        ):
            return f"{name} has no winner: its best trial failed in its refit. Run it again with confirm: true."
        lack = "refit of its best trial" if self.best else "complete trial"
        return f"{name} has no {lack} yet, and so no winner. Run it again to finish it."

    @property
    def is_all_ruled_out(self) -> bool:
        return {trial.is_ruled_out for trial in ended_trials(self.runs)} == {True}

    @property
    def is_exhausted(self) -> bool:
        """Whether its sampler has run every configuration, though its budget would allow more."""
        budget = Budget(self.settings, self.space, self.runs)
        has_ended = not self.settings.is_grid and len(ended_trials(self.runs)) >= self.planned
        return has_ended and not self.is_settled and all(map(budget.left, budget.spaces))

    @property
    def damage_remarks(self) -> list[str]:
        if not self.damaged:
            return []
        runs = some([run.relative_to(self.folder.path).as_posix() for run in self.damaged])
        return [
            f"The records of these runs are damaged, so they are left out, even if one of them had won: {runs}. "
            "Restore them, or run the search again, which does those runs anew."
        ]

    @property
    def precision_remarks(self) -> list[str]:
        """Say so if some runs were computed in another precision than others, or in an unknown one."""
        precisions = {run.precision for run in self.current if run.results}
        named = " and ".join(sorted(filter(None, precisions)))
        if len(precisions) < 2:
            return []
        if None in precisions:
            return [
                f"Some runs are in {named} and the others do not name their precision, so they may not compare exactly."
            ]
        return [f"Its runs are in different precisions, {named}, and so do not compare exactly."]

    @property
    def on_all_classes(self) -> bool:
        return all(listing.base_count == len(listing.classes) for listing in self.listings.values())

    @property
    def validates_new(self) -> bool:
        """Whether its validation scores have a New and an H."""
        return not self.on_all_classes and self.settings.validation.has_new_scores

    @property
    def val_metric(self) -> str:
        """The name of the validation score that its runs are ranked by."""
        if self.settings.validation.drift_penalty and not self.on_all_classes:
            return "penalised"
        return self.settings.objective if self.validates_new else "balanced"

    @cached_property
    def table(self) -> list[GroupSummary]:
        """A grid's cells, each over its seeds. Other searches have none."""
        return [*map(summary_of, self.table_groups)] if self.settings.is_grid else []

    @cached_property
    def table_groups(self) -> list[groups.RunGroup]:
        """The runs of each line of a paper's table: a row's, a grid's cell's, or those that the verdict weighs."""
        if self.settings.rows:
            return groups.row_cells(self.cells, self.runs, self.manifest.datasets)
        if self.settings.is_grid:
            return groups.grid_cells(self.settings, self.runs)
        named = groups.titled(self._groups, self.settings)
        if self.settings.equal_budget:
            return groups.one_for_each_arm(named, self.leaders, self.settings)
        return [*(groups.RunGroup([run]) for run in self.ensembles if not self.confirmed), *named]

    @cached_property
    def _groups(self) -> list[groups.RunGroup]:
        settings, runs = self.settings, self.current
        if self.chosen is None:
            return []
        if len(settings.draws) > 1:
            on_equal_seeds = groups.on_equal_seeds(runs, self._is_in_space)
            return in_order(groups.grid_cells(settings, on_equal_seeds))
        by_arm = settings.equal_budget and not settings.validation.makes_classifier
        chosen = [self.chosen, *(each for each in self.leaders[1:] if by_arm and fitted(each, runs))]
        return self.confirmed or groups.unconfirmed(settings, runs, chosen)

    def _is_in_space(self, trial: Run) -> bool:
        return trial.space == len(self.manifest.spaces) or self.space.contains(trial.params)

    @cached_property
    def confirmed(self) -> list[groups.RunGroup]:
        """The configurations of the latest confirmation that has finished, the best first."""
        fresh = in_order(groups.confirmed(self.current, self.leaders, self.lost))
        return fresh if fresh and fresh[0].runs else []

    @property
    def lost(self) -> groups.Lost:
        trials = {int(run.name) for run in self.damaged if run.parent.name == "trials"}
        return groups.Lost(trials, sum(run.parent.name == "confirmations" for run in self.damaged))

    @property
    def _unconfirmed_leaders(self) -> list[int]:
        if not self.confirmed:
            return []
        runs = [each.ended[0] for each in self.confirmed]
        leaders = self.leaders[: None if self.settings.confirm else 1]
        return [trial.number for trial in leaders if not is_among(trial, runs)]
