"""How long the runs that a search still owes will take. A guess that could be far out is not made."""

from collections import Counter, defaultdict
from functools import cached_property
from itertools import pairwise
from statistics import fmean

from pretune.config.space import Choice, Range
from pretune.decision.budget import rung_epochs
from pretune.decision.plan import Stage
from pretune.decision.search import Search
from pretune.parts.core.parameter import Params
from pretune.store.run import ENSEMBLE, Role, Run, ended_trials

_CLASS_FOLDS = 2
# A pace is known once so many trials have ended, or this share of them if that is fewer.
_TIMED_TRIALS, _TIMED_SHARE = 4, 0.2

_Kind = tuple[bool, str | None]
"""Whether a run has epochs, and its method. `None` stands for all methods."""


def seconds_left(search: Search, stages: list[Stage]) -> float | None:
    """Return it as if one worker had it all. There is none until runs like these were timed."""
    pace = _Pace(search)
    if not pace.is_known(stages):
        return None
    return sum(
        sum(map(pace.seconds_for, stage.runs)) + stage.open * pace.seconds_for_one(stage.role) for stage in stages
    )


class _Pace:
    """The speed of a search's runs."""

    def __init__(self, search: Search) -> None:
        self._search = search

    @cached_property
    def by_kind(self) -> dict[_Kind, float]:
        """Seconds an epoch, by method and for all methods. A run without epochs counts as one."""
        seconds, epochs = defaultdict[_Kind, float](float), Counter[_Kind]()
        for run in (run for run in self._search.runs if run.seconds and run.is_trained):
            for method in (run.params["method"], None):
                key = ("epochs" in run.params, method)
                seconds[key] += run.seconds
                epochs[key] += max(1, run.epochs) * self._trainings(run)
        return {key: seconds[key] / epochs[key] for key in seconds}

    def is_known(self, stages: list[Stage]) -> bool:
        """Methods differ a hundredfold in speed, and a worker's first epochs are slow."""
        runs, timed = [run for stage in stages for run in stage.runs], self.by_kind.keys()
        methods = {run.params["method"] for run in runs if "epochs" in run.params}
        ended = [run for run in self._search.runs if run.state != "running" and run.seconds and run.epochs]
        if self._search.manifest.rows and any(stage.open for stage in stages):  # whose searches may be of any method
            return False
        if any(stage.open for stage in stages if stage.role == "trial") and "epochs" in self._usual_trial:
            methods |= {params["method"] for params in self._search.manifest.defaults if "epochs" in params}
            if sum(run.role == "trial" for run in ended) < min(_TIMED_TRIALS, _TIMED_SHARE * self._trained_trials):
                return False
        return bool(timed) and methods <= {run.params["method"] for run in ended}

    @property
    def _trained_trials(self) -> int:
        return self._search.planned - sum(not trial.epochs for trial in ended_trials(self._search.runs))

    def seconds_for(self, run: Run) -> float:
        """Return those of its remaining epochs, at the pace of its method or else of all that are as trained."""
        is_trained = "epochs" in run.params
        pace = self.by_kind.get((is_trained, run.params["method"])) or self.by_kind.get((is_trained, None), 0.0)
        return self._epochs_left(run) * self._trainings(run) * pace

    def _epochs_left(self, run: Run) -> float:
        """Count each stretch between two rungs by the chance that the run gets so far."""
        settings = self._search.settings
        rungs = sorted({epoch for epoch in rung_epochs(run, settings) if epoch > run.epochs})
        stretches = pairwise([run.epochs, *rungs, run.length or 1])
        return float(sum((end - start) / settings.reduction**passed for passed, (start, end) in enumerate(stretches)))

    def seconds_for_one(self, role: Role) -> float:
        """Return those of a run whose configuration is open. The first trials show too little of what pruning saves."""
        trained = [trial.seconds for trial in ended_trials(self._search.runs) if trial.epochs and trial.seconds]
        if role == "trial" and len(later := trained[_TIMED_TRIALS:]) >= _TIMED_TRIALS:
            return fmean(later)
        return self.seconds_for(Run(role, -1, ENSEMBLE if role == "ensemble" else self._usual_trial, 0))

    @cached_property
    def _usual_trial(self) -> Params:
        """All that is known of a trial before it is proposed: the epochs that it would have if it were not pruned."""
        match self._search.space.searched.get("epochs"):
            case Choice(values):
                epochs = fmean(map(float, values))
            case Range(low, high):
                epochs = (low + high) / 2
            case _:
                defaults = self._search.manifest.defaults or self._search.space.baselines()
                epochs = fmean([params.get("epochs", 0) for params in defaults] or [0])
        return {"method": None, "epochs": epochs} if epochs else {"method": None}

    def _trainings(self, run: Run) -> int:
        trained_on = len(self._search.manifest.datasets_of(run)) - len(run.taken)
        return self._on_a_dataset(run) * (trained_on or len(run.taken))

    def _on_a_dataset(self, run: Run) -> int:
        """A sampled trial trains on the folds alone, and any other run on all the base classes too."""
        settings = self._search.settings
        if run.skips_folds or not settings.validation.needs_refit:
            return 1
        is_sampled = run.role == "candidate" or (run.role == "trial" and not settings.is_grid)
        return _CLASS_FOLDS if is_sampled else _CLASS_FOLDS + 1
