"""Who proposes and prunes a search's trials. Each arm of its budget has a study and rungs of its own."""

from collections import defaultdict
from collections.abc import Sequence

from pretune.config.settings import Settings
from pretune.config.space import Space
from pretune.decision.budget import Arm, Budget, arm_of
from pretune.parts.core.parameter import Params
from pretune.search.pruning import Asha
from pretune.search.study import Study
from pretune.store.run import Proposer, Run


class Sampling:
    """Gives the next trial to the arm that has had least. It hears of every run as it starts, trains and ends."""

    def __init__(self, space: Space, settings: Settings, runs: list[Run], leaders: Sequence[Params] = ()) -> None:
        """An earlier round's `leaders` go first, and then what the settings enqueue."""
        self._settings, self._budget = settings, Budget(settings, space, runs)
        self._studies: dict[Arm, Study] = {}
        searched = [{name: each[name] for name in space.searched if name in each} for each in leaders]
        enqueued = [*searched, *(settings.enqueue or [])]
        for arm, own in self._budget.spaces.items() if settings.sampler != "grid" else ():
            fitting = [given for given in enqueued if _fits(given, own)]
            self._studies[arm] = Study(own, settings, self._budget.trials_of(arm), fitting, self._budget.quota)
        self._exhausted: set[Arm] = set()
        self._rungs = defaultdict[Arm, Asha](lambda: Asha(settings, []))
        for arm in {arm_of(run, settings) for run in runs if run.role == "trial"}:
            self._rungs[arm] = Asha(settings, self._budget.trials_of(arm))
        for run in runs:
            if run.role == "baseline":
                self.hear(run)

    @property
    def remaining(self) -> int:
        return sum(map(self._budget.left, self._open_arms))

    @property
    def unrun(self) -> list[Params]:
        """The enqueued configurations for which no trial is left."""
        spent = (study for arm, study in self._studies.items() if not self._budget.left(arm))
        waiting = [given for study in spent for given in study.enqueued]
        return [given for at, given in enumerate(waiting) if given not in waiting[:at]]

    def is_untrained_next(self, number: int) -> bool:
        return any(self._studies[arm].is_untrained_next(number) for arm in self._open_arms[:1])

    def propose(self, number: int) -> tuple[Params, Proposer] | None:
        for arm in self._open_arms:
            if proposal := self._studies[arm].ask(number):
                return proposal
            self._exhausted.add(arm)
        return None

    def passes(self, trial: Run, rung: int, objective: float) -> bool:
        return self._rungs[arm_of(trial, self._settings)].passes(trial.number, rung, objective) or trial.is_retrained

    def hear(self, run: Run) -> None:
        self._budget.count(run)
        arm = arm_of(run, self._settings)
        if (run.role, run.state) == ("trial", "failed"):
            self._rungs[arm].forget(run.number)
        study = self._studies.get(arm)
        if study and run.role == "trial" and run.state != "running":
            study.tell(run)
        elif study and run.role == "baseline" and run.result and run.params["method"] != "zeroshot":
            study.learn_from(run)

    @property
    def _open_arms(self) -> list[Arm]:
        """In the order of their turns."""
        arms = [arm for arm in self._studies if arm not in self._exhausted and self._budget.left(arm)]
        return sorted(arms, key=self._turn)

    def _turn(self, arm: Arm) -> tuple[bool, float, int]:
        """Failing may take no time, so the number of trials breaks ties."""
        return not self._studies[arm].enqueued, self._budget.spent(arm), len(self._budget.trials_of(arm))


def _fits(given: Params, space: Space) -> bool:
    """Tell whether a space has a configuration with all of these values."""
    is_inside = all(space.holds(name, value) for name, value in given.items())
    return is_inside and given.keys().isdisjoint(space.narrowed(given).idle())
