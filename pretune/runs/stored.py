"""A search as its folder tells it, finished or not. Reading one needs neither its data, nor its model, nor MLflow."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pretune.config.settings import SETTINGS, Settings
from pretune.config.space import Space
from pretune.errors import InputError
from pretune.runs.budget import Budget
from pretune.runs.decision import groups
from pretune.runs.decision.confirmation import is_among
from pretune.runs.decision.figures import Standing, standing_of
from pretune.runs.decision.incumbent import standing_trial
from pretune.runs.decision.leaders import leaders_of
from pretune.runs.decision.quality import Answers, Quality
from pretune.runs.decision.verdict import Verdict, in_order, verdict_of
from pretune.runs.folder import MANIFEST_FILE, SearchFolder
from pretune.runs.records import Listing, Manifest, Record, ended_trials, fitted, ranked


@dataclass(frozen=True)
class StoredSearch:
    """A search's records at one moment, and what follows from them: its settings, its verdict and its winner."""

    folder: SearchFolder
    manifest: Manifest
    records: list[Record]
    """By role and number, the running ones included."""

    @classmethod
    def open(cls, path: Path) -> Self:
        """Return its latest round."""
        folder = SearchFolder.latest(path)
        if not (manifest := folder.manifest()):
            raise InputError(f"{path} holds no search: it has no {MANIFEST_FILE}. Give the output folder of a search.")
        return cls(folder, manifest, folder.records())

    @property
    def name(self) -> str:
        return self.folder.path.name + (f", round {self.folder.round}" if self.folder.round > 1 else "")

    def with_a_winner(self, note: Callable[[str], None]) -> Self:
        """Return it, unless it is a round that has no winner yet, while an earlier one has."""
        for number in range(0 if self.winner else self.folder.round - 1, 0, -1):
            folder = replace(self.folder, round=number)
            if (manifest := folder.manifest()) and (earlier := type(self)(folder, manifest, folder.records())).winner:
                note(
                    f"Round {self.folder.round} has no winner yet, so this is the model of round {number}, which "
                    "knows nothing of the latest data. Run the search again to finish that round."
                )
                return earlier
        return self

    @cached_property
    def settings(self) -> Settings:
        """As of the latest start."""
        values: dict[str, Any] = self.manifest.identity | {"plugins": None} | self.manifest.latest
        return Settings(**{each.attribute: values[key] for key, each in SETTINGS.items() if key in values})

    @cached_property
    def space(self) -> Space:
        """Its latest version. Trials of earlier ones may lie outside it."""
        return replace(Space.of_document(self.manifest.parameters), once_given=self.manifest.once_given)

    @cached_property
    def current(self) -> list[Record]:
        """The records, less those of defaults that an edit of the space has replaced."""
        return [record for record in self.records if not self.manifest.is_superseded(record)]

    @cached_property
    def planned(self) -> int:
        """How many trials there will be in the end. For a budget of time, that is an estimate."""
        if self.settings.equal_time:
            return Budget(self.settings, self.space, self.records).planned()
        return self.manifest.planned

    @cached_property
    def leaders(self) -> list[Record]:
        """The trials that a confirmation would rerun."""
        return leaders_of(self.records, self.settings, self.space, self.manifest.edition)

    @cached_property
    def listings(self) -> dict[str, Listing]:
        """By data set, in the order of `settings.sources`."""
        return {name: listing for name in self.manifest.datasets if (listing := self.folder.listing(name))}

    @property
    def best(self) -> Record | None:
        """The complete trial with the best validation score, unless nothing is to be chosen."""
        return next(iter(ranked(self.records)), None) if self.settings.chooses else None

    @cached_property
    def chosen(self) -> Record | None:
        """The best trial. Of a classifier's, the first stands unless another beats it by more than noise."""
        if self.best and self.settings.cross_validates and len(self.settings.draws) == 1:
            return standing_trial(self.records, self.folder, self.listings)
        return self.best

    @cached_property
    def answered_by(self) -> Record | None:
        """The run of a classifier whose held-out answers are reported: the winner, if it has the listed images."""
        if not (self.settings.cross_validates and (winner := self.winner)):
            return None
        first_draw = self.settings.draws[0].seed
        if winner.draw == first_draw or self.settings.shots == "all":
            return winner
        alike = (run for run in self.records if run.draw == first_draw and run.state == "complete")
        return next((run for run in alike if run.params == winner.params), None)

    @cached_property
    def answers(self) -> dict[str, Answers]:
        run = self.answered_by
        return {name: Answers(each, self.folder.held_out(run, name)) for name, each in self.listings.items() if run}

    @property
    def qualities(self) -> dict[str, Quality]:
        """A classifier's, by data set."""
        run, found = self.answered_by, {}
        for name, answers in self.answers.items():
            assert run
            assert run.outcome
            found[name] = answers.quality(run.datasets.get(name, run.outcome).fitted_images or 0)
        return found

    @cached_property
    def verdict(self) -> Verdict | None:
        if not self._groups:
            return None
        named, left_out = groups.titled(self._groups, self.settings), self._unconfirmed_leaders
        return verdict_of(named, self.folder, self.listings, self._redrawn, left_out, self.settings.objective)

    @property
    def winner(self) -> Record | None:
        """The run with the best prompt: the best configuration's best on validation images."""
        if self._groups and (len(self._groups[0].ended) > 1 or len(self.settings.draws) > 1):
            return max(self._groups[0].runs, key=lambda run: run.outcome.objective if run.outcome else 0)
        return fitted(self.chosen, self.records) if self.chosen else None

    def required_winner(self) -> Record:
        if winner := self.winner:
            return winner
        raise InputError(self.why_no_winner(str(self.folder.path)))

    def why_no_winner(self, name: str = "This search") -> str:
        if not self.settings.chooses:
            kind = "select_on: none" if self.settings.select_on == "none" else "a list of shots"
            return f"{name} is a grid with {kind}, and has no winner. Each cell's prompt is under trials."
        if self.best and any(
            (each.role, each.source) == ("refit", self.best.number) and each.error for each in self.records
        ):
            return f"{name} has no winner: its best trial failed in its refit. Run it again with confirm: true."
        lack = "refit of its best trial" if self.best else "complete trial"
        return f"{name} has no {lack} yet, and so no winner. Run it again to finish it."

    @property
    def unfinished(self) -> str | None:
        """What the search still lacks, if anything."""
        ended = len(ended_trials(self.records))
        if ended < self.planned:
            return f"{ended:,} of its {self.planned:,} trials have ended"
        if self.settings.confirm and self.verdict:
            if not self.verdict.confirmed or self.verdict.unconfirmed_leaders:
                return "its leaders are not yet confirmed"
            if (seeds := len(self._confirmed[0].ended)) < self.settings.confirm_seeds:
                return f"its leaders are confirmed on {seeds} of {self.settings.confirm_seeds} seeds"
        if self.best and not self.winner:
            return "its best trial is not yet refitted"
        return "some of its runs have not ended" if any(each.state == "running" for each in self.current) else None

    @property
    def on_all_classes(self) -> bool:
        return all(listing.base_count == len(listing.classes) for listing in self.listings.values())

    @property
    def validates_new(self) -> bool:
        """Whether its validation scores have a New and an H."""
        return not self.on_all_classes and self.settings.select_on != "base"

    @property
    def val_metric(self) -> str:
        """The name of the validation score that its runs are ranked by."""
        return self.settings.objective if self.validates_new else "balanced"

    @cached_property
    def table(self) -> list[Standing]:
        """A grid's cells, each over its seeds. Other searches have none."""
        if self.settings.sampler != "grid":
            return []
        return [*map(standing_of, groups.grid_cells(self.settings, self.space, self.records))]

    @cached_property
    def _groups(self) -> list[groups.RunGroup]:
        settings, records = self.settings, self.current
        if self.chosen is None:
            return []
        if len(settings.draws) > 1:
            on_equal_seeds = groups.on_equal_seeds(records, self._is_in_space)
            return in_order(groups.grid_cells(settings, self.space, on_equal_seeds))
        by_arm = settings.equal_budget and not settings.cross_validates
        chosen = [self.chosen, *(each for each in self.leaders[1:] if by_arm and fitted(each, records))]
        return self._confirmed or groups.unconfirmed(settings, records, chosen)

    def _is_in_space(self, trial: Record) -> bool:
        return trial.space == len(self.manifest.space_versions) or self.space.contains(trial.params)

    @cached_property
    def _confirmed(self) -> list[groups.RunGroup]:
        fresh = in_order(groups.confirmed(self.current, self.leaders))
        return fresh if fresh and fresh[0].runs else []

    @property
    def _unconfirmed_leaders(self) -> list[int]:
        if not self._confirmed:
            return []
        runs = [each.ended[0] for each in self._confirmed]
        leaders = self.leaders[: None if self.settings.confirm else 1]
        return [trial.number for trial in leaders if not is_among(trial, runs)]

    @property
    def _redrawn(self) -> list[str]:
        if self.manifest.redrawn is not None:
            return self.manifest.redrawn
        # Format 1 has only the settings, and one fingerprint over both splits of each draw.
        if len({*self.manifest.draws.values()}) == 1:
            return []
        sizes = {"train": self.settings.shots, "val": self.settings.val_shots}
        return [split for split, size in sizes.items() if size != "all"]
