"""What a search still owes, in runs and in training time. Its progress and `pretune status` both count by this."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property
from statistics import fmean

from pretune.config.space import Choice, Range
from pretune.config.spec import Spec
from pretune.data.dataset import PLAIN_TEMPLATE
from pretune.parts.core.parameter import Params, same_configuration
from pretune.runs.budget import Budget
from pretune.runs.records import Record, Role, ended_trials, ranked
from pretune.runs.stored import StoredSearch
from pretune.search import plan

_CLASS_FOLDS = 2

_Kind = tuple[bool, str | None]
"""Whether a run has epochs, and its method. `None` stands for all methods."""


class Outlook:
    """A forecast from a search's records. Until its trials have ended, the leaders and so the counts may change."""

    def __init__(self, search: StoredSearch, records: list[Record] | None = None) -> None:
        """Newer `records` replace the search's own, and nothing is then read from its folder a second time."""
        self._has_probes = search.on_all_classes
        if records is not None:
            search = replace(search, records=records)
        self._search, self._settings, self._records = search, search.settings, search.records
        self._spec = Spec(search.name, search.settings, search.space, [], frozenset(), True, search.manifest.edition)
        self._running = {(run.role, run.number): run for run in search.records if run.state == "running"}
        self._ended_trials = ended_trials(search.records)

    @property
    def best(self) -> Record | None:
        return self._search.best

    @property
    def ended(self) -> int:
        return len(self._records) - len(self._running)

    @cached_property
    def left(self) -> Counter[Role]:
        """The runs that have not ended, by role. Those that are running are among them."""
        left = Counter(run.role for run in self._owed)
        left["trial"] += self._unproposed
        return +left

    @property
    def total(self) -> int:
        return self.ended + self.left.total()

    @property
    def seconds_left(self) -> float | None:
        """The training time of all that is left, as if one worker had it. There is none until an epoch was timed."""
        if not self._paces:
            return None
        return sum(map(self._seconds_owed, self._owed)) + self._unproposed * self._seconds_a_trial

    @cached_property
    def _owed(self) -> list[Record]:
        """All but the trials that have not begun. Where a leader is still to be found, a stand-in has its place."""
        begun = [run for run in self._running.values() if run.role == "trial"][: self._trials_left]
        return [*self._baselines(), *begun, *self._closing(), *self._probes()]

    @property
    def _trials_left(self) -> int:
        return max(0, self._search.planned - len(self._ended_trials))

    @cached_property
    def _unproposed(self) -> int:
        return self._trials_left - sum(run.role == "trial" for run in self._owed)

    @cached_property
    def _defaults(self) -> list[Params]:
        return self._search.manifest.defaults or [*map(self._as_it_ran, self._search.space.baselines())]

    def _as_it_ran(self, preset: Params) -> Params:
        """An older manifest has no defaults. Only their runs show what the backbone and the data filled in."""
        decided = {name: value for name, value in preset.items() if value is not None}
        unsearched = (run for run in self._records if run.role != "trial" and run.source is None)
        return next((run.params for run in unsearched if same_configuration(decided, run.params)), preset)

    def _baselines(self) -> list[Record]:
        stored = [run for run in self._search.current if run.role == "baseline"]
        begun = [run for run in self._running.values() if run.role == "baseline"]
        lacking = self._lacking_zero_shot([run.params for run in stored if run.params["method"] == "zeroshot"])
        if self._settings.sampler != "grid" and not self._settings.cross_validates:
            methods = {run.params["method"] for run in stored}
            lacking += [params for params in self._defaults if params["method"] not in methods]
        return [*begun, *(_stand_in("baseline", params) for params in lacking)]

    def _lacking_zero_shot(self, stored: list[Params]) -> list[Params]:
        """The data's own template runs first, and so tells whether the plain one is another."""
        if "template" in self._search.space.fixed:
            templates = {self._search.space.fixed["template"]}
        else:
            once_fixed = [version.parameters.get("template", "") for version in self._search.manifest.space_versions]
            templates = {params["template"] for params in stored if params["template"] not in once_fixed}
        wanted = {(template, backbone) for template in {PLAIN_TEMPLATE, *templates} for backbone in self._backbones}
        begun = {(params["template"], params.get("backbone")) for params in stored}
        return [{"method": "zeroshot"} for _ in wanted - begun]

    @cached_property
    def _backbones(self) -> set[str | None]:
        """Those that get a zero-shot baseline: the first, and each on which a trial completes."""
        if "backbone" not in self._search.space.searched:
            return {None}
        listed = self._spec.backbones
        used = {trial.params["backbone"] for trial in ranked(self._records)}
        return used.union(listed if self._trials_left else listed[:1])

    def _closing(self) -> list[Record]:
        settings, leaders = self._settings, self._search.leaders
        runs = plan.closing_runs(self._spec, self._defaults, self._records)
        places = len(Budget(settings, self._search.space).spaces) if settings.equal_budget else settings.confirm_top
        unfound = max(0, min(places - len(leaders), self._trials_left))
        entrants = [self._usual_trial] * unfound
        if unfound and not leaders:
            entrants += self._defaults
        runs += [_stand_in("confirmation", params) for _ in settings.fresh_draws for params in entrants]
        if settings.select_on == "base_folds" and settings.sampler != "grid":
            if settings.equal_budget and not settings.confirm:
                runs += [_stand_in("refit", self._usual_trial)] * unfound
            elif unfound and not leaders:
                runs.append(_stand_in("refit", self._usual_trial))
        return runs

    def _probes(self) -> list[Record]:
        if not self._has_probes:
            return []
        will_confirm = self._trials_left or self._search.leaders
        fresh = self._settings.fresh_draws if will_confirm else []
        return plan.probe_runs([*self._settings.draws, *fresh], self._records)

    @cached_property
    def _usual_trial(self) -> Params:
        """All that is known of a trial before it is proposed: the epochs that it would have if it were not pruned."""
        match self._search.space.searched.get("epochs"):
            case Choice(values):
                epochs = fmean(map(float, values))
            case Range(low, high):
                epochs = (low + high) / 2
            case _:
                epochs = fmean([params.get("epochs", 0) for params in self._defaults] or [0])
        return {"method": None, "epochs": epochs} if epochs else {"method": None}

    @cached_property
    def _seconds_a_trial(self) -> float:
        """Ended trials show what pruning saves. Untrained ones that were put first say nothing about the rest."""
        usual = [trial for trial in self._ended_trials if trial.epochs or trial.proposer != "enqueue"]
        if timed := [trial.seconds for trial in usual if trial.seconds]:
            return fmean(timed)
        return self._seconds_owed(_stand_in("trial", self._usual_trial))

    def _seconds_owed(self, run: Record) -> float:
        """A run's remaining epochs, at the pace of its method or else of all that are as trained as it is."""
        run = self._running.get((run.role, run.number), run)
        is_trained = "epochs" in run.params
        pace = self._paces.get((is_trained, run.params["method"])) or self._paces.get((is_trained, None), 0.0)
        epochs: float = run.params.get("epochs", 1) - run.epochs
        return epochs * self._trainings(run) * pace

    @cached_property
    def _paces(self) -> dict[_Kind, float]:
        """Seconds an epoch, by method and for all methods. A run without epochs counts as one."""
        seconds, epochs = defaultdict[_Kind, float](float), Counter[_Kind]()
        timed = [run for run in self._records if run.seconds]
        for run in timed:
            for method in (run.params["method"], None):
                key = ("epochs" in run.params, method)
                seconds[key] += run.seconds
                epochs[key] += max(1, run.epochs) * self._trainings(run)
        return {key: seconds[key] / epochs[key] for key in seconds}

    def _trainings(self, run: Record) -> int:
        """A sampled trial trains on the folds alone, and any other run on all the base classes too."""
        if self._settings.select_on != "base_folds":
            return 1
        is_sampled = run.role == "trial" and self._settings.sampler != "grid"
        return _CLASS_FOLDS if is_sampled else _CLASS_FOLDS + 1


def _stand_in(role: Role, params: Params) -> Record:
    return Record(role, -1, params, 0)
