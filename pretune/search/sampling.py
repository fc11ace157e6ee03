"""Who proposes and prunes a search's trials. Each arm of its budget has an Optuna study and ASHA's rungs of its own.

Both are rebuilt from the runs whenever a search starts. Ray's own `OptunaSearch` records stopped trials as complete,
repeats configurations, and cannot be extended.
"""

import random
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import islice

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from pretune.config.rows import RowSearch
from pretune.config.settings import Settings
from pretune.config.space import ALIKE_WITHIN, Choice, Dimension, Space
from pretune.decision.budget import Arm, Budget, arm_of, rung_objectives
from pretune.kinds import Value
from pretune.parts.core.parameter import Configuration, Params
from pretune.parts.core.part import Part
from pretune.parts.core.registry import Registry
from pretune.parts.tuning import tunes_images
from pretune.seeds import derive_seed
from pretune.store.run import Proposer, Run

# About those of a small data set.
_SHOTS, _SHOTS_A_CLASS, _NAME_TOKENS = 80, 16, 24
# An image through a B/16 tower, in text tokens.
_IMAGE_TOKENS = 400

_ATTEMPTS = 12
_CANDIDATES = 1000
_KEPT_APART = 100  # later trials may refine
_RELENTING = 0.8
# A row is sampled as if it had so many trials, so that a larger budget only goes on from a smaller one.
_AS_FOR_A_ROW = 20


def effort(params: Params, registry: Registry) -> float:
    """Guess a configuration's training time, in tokens through the text tower, so that cheap ones can go first.

    Measured times would be closer, but would make a search's proposals depend on its machine.
    """
    if "epochs" not in params:
        return 0
    batch = min(params["batch_size"], _SHOTS)
    given = params.get("total_steps") or _SHOTS_A_CLASS * (params.get("steps_per_shot") or 0)
    steps = given or params["epochs"] * (_SHOTS // batch)
    parts = registry.parts_of(params)
    text = (_NAME_TOKENS + (params.get("context_length") or 4)) * (batch if parts.having(Part.fuse) else 1)
    through_tower = params.get("vision", "none") != "none" or tunes_images(params)
    return float(steps * (text + through_tower * batch * _IMAGE_TOKENS))


def startup_trials(trials: int) -> int:
    """Return how many random trials must end before TPE takes over."""
    return min(max(4, trials // 4), 20)


class Study:
    """Proposes trials, and hears how they ended."""

    def __init__(
        self,
        space: Space,
        settings: Settings,
        runs: list[Run],
        enqueued: Sequence[Params],
        trials: int,
        is_affordable: Callable[[Params], bool] = bool,
    ) -> None:
        """The `enqueued` configurations go first, of about so many `trials` in all. It proposes only the affordable."""
        self._is_affordable = is_affordable
        self._portfolio = [
            *{Configuration.of(each): each for each in map(space.around, settings.portfolio or [])}.values()
        ]
        """Those of its configurations that have not run yet."""
        self._space, self._settings, self._trials = space, settings, trials
        self._seen: set[Hashable] = set()
        self._tried: list[Params] = []
        self._open: dict[int, optuna.Trial] = {}
        self._ended = 0
        self.enqueued = [*enqueued]
        """Those that have not run yet."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.optuna = optuna.create_study(direction="maximize")
        for run in runs:
            self._reopen(run.number, run.params, was_enqueued=run.proposer == "enqueue")
            if run.state != "running":
                self.tell(run)

    def ask(self, number: int, turn: int | None = None) -> tuple[Params, Proposer] | None:
        """Propose a configuration that has not been seen, and say who did. Return `None` if there is none left.

        Its random numbers come from its `turn`, which by default is its number.
        """
        turn = number if turn is None else turn
        if enqueued := self._next_enqueued(turn):
            self._reopen(number, enqueued, was_enqueued=True)
            return enqueued, "enqueue"
        by_tpe = self._settings.sampler == "tpe" and self._ended >= startup_trials(self._trials)
        params = self._best_candidate(turn, by_tpe)
        proposer: Proposer = "tpe" if by_tpe and params else "random"
        params = params or self._any_unseen(turn)
        if params is None:
            return None
        self._reopen(number, params)
        return params, proposer

    def _best_candidate(self, number: int, by_tpe: bool) -> Params | None:
        """Before TPE, take the cheaper of two, so that it has something to learn from sooner."""
        candidates = self._candidates(number, by_tpe)
        if self._settings.sampler == "random" or len(self._tried) >= _KEPT_APART:
            return next(candidates, None)
        rivals = islice(self._distinct(candidates), 1 if by_tpe else 2)
        return min(rivals, key=lambda params: effort(params, self._space.registry), default=None)

    def _distinct(self, candidates: Iterator[Params]) -> Iterator[Params]:
        """Pass over what is nearly an earlier run, but ask for less distance each time, since a range fills up."""
        within = ALIKE_WITHIN
        for params in candidates:
            if any(self._space.are_alike(params, earlier, within) for earlier in self._tried):
                within *= _RELENTING
            else:
                yield params

    def _candidates(self, number: int, by_tpe: bool) -> Iterator[Params]:
        for attempt in range(_ATTEMPTS):
            # Seeding each proposal makes a resumed search go on as if it had never stopped.
            seed = derive_seed(self._settings.seed, "sampler", number, attempt)
            self.optuna.sampler = _sampler(by_tpe, seed, attempt)
            trial = self.optuna.ask()
            params = self._sample(trial)
            self.optuna.tell(trial, state=TrialState.FAIL)  # which samplers ignore
            if self._is_open(params):
                yield params

    def _is_open(self, params: Params) -> bool:
        return self._space.identity(params) not in self._seen and self._is_affordable(params)

    def _any_unseen(self, number: int) -> Params | None:
        generator = random.Random(derive_seed(self._settings.seed, "unseen", number))
        everything = self._space.configurations(generator)
        unseen = list(islice(filter(self._is_open, everything), _CANDIDATES))
        return generator.choice(unseen) if unseen else None

    def is_untrained_next(self, number: int) -> bool:
        """Tell whether this trial would be an enqueued one without epochs."""
        enqueued = self._next_enqueued(number)
        return enqueued is not None and "epochs" not in enqueued

    def tell(self, run: Run) -> None:
        trial = self._open.pop(run.number)
        self._ended += 1
        if run.result is None:
            # TPE ignores failed trials, and so would keep exploring where they fail. This it ranks last.
            self.optuna.tell(trial, state=TrialState.PRUNED)
            return
        for rung, objective in rung_objectives(run, self._settings).items():
            trial.report(objective, rung)
        if run.state == "pruned":
            self.optuna.tell(trial, state=TrialState.PRUNED)
        else:
            self.optuna.tell(trial, run.result.objective)

    def learn_from(self, baseline: Run) -> None:
        """A method's defaults are no trial, but show the sampler a point that its authors found good."""
        assert baseline.result
        self.optuna.tell(self._trial_of(baseline.params), baseline.result.objective)

    def _next_enqueued(self, number: int) -> Params | None:
        """The portfolio comes first. What another leaves out is drawn at random, until all that it gives applies."""
        if first := next(filter(self._is_affordable, self._portfolio), None):
            return first
        generator = random.Random(derive_seed(self._settings.seed, "enqueue", number))
        for given in [*self.enqueued]:
            for params in (self._space.completed(given, generator) for _ in range(_CANDIDATES)):
                if given.items() <= params.items() and self._is_open(params):
                    return params
            self.enqueued.remove(given)  # all that it could mean has run, or would take too long
        return None

    def _reopen(self, number: int, params: Params, *, was_enqueued: bool = False) -> None:
        self._open[number] = self._trial_of(params)
        self._seen.add(self._space.identity(params))
        self._strike_off(params, was_enqueued)
        # Of a portfolio's that differ only in what is filled in, it is the run of the one which says most.
        stated = [{item for item in each.items() if item[1] is not None} for each in self._portfolio]
        if fitting := [(len(given), at) for at, given in enumerate(stated) if given <= params.items()]:
            del self._portfolio[max(fitting)[1]]

    def _trial_of(self, params: Params) -> optuna.Trial:
        """A run from outside the space tells the sampler about those of its values that lie inside."""
        space = self._space
        inside = [name for name in space.searched if params.get(name) is not None and space.holds(name, params[name])]
        self._tried.append(params)
        self.optuna.sampler = optuna.samplers.RandomSampler()
        self.optuna.enqueue_trial({name: params[name] for name in inside})
        return self.optuna.ask({name: distribution(space.searched[name]) for name in inside})

    def _strike_off(self, params: Params, was_enqueued: bool) -> None:
        """A trial is the run of one enqueued configuration at most, and of any that spell it out in full."""
        fitting = [given for given in self.enqueued if given.items() <= params.items()]
        whole = [given for given in fitting if self._space.searched.keys() & params.keys() <= given.keys()]
        done = whole or (fitting[:1] if was_enqueued else [])
        self.enqueued = [given for given in self.enqueued if given not in done]

    def _sample(self, trial: optuna.Trial) -> Params:
        def pick(name: str, dimension: Dimension) -> Value:
            if isinstance(dimension, Choice):
                return trial.suggest_categorical(name, dimension.values)  # type: ignore[return-value]
            if isinstance(dimension.low, int):
                return trial.suggest_int(name, dimension.low, int(dimension.high), log=dimension.log)
            return trial.suggest_float(name, dimension.low, dimension.high, log=dimension.log)

        return self._space.sample(pick)


def _sampler(by_tpe: bool, seed: int, attempt: int) -> optuna.samplers.BaseSampler:
    if not by_tpe:
        return optuna.samplers.RandomSampler(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        # `group` models conditional parameters jointly. After a repeat, fewer candidates make TPE less greedy.
        return optuna.samplers.TPESampler(
            n_startup_trials=0,
            n_ei_candidates=max(1, 24 >> attempt),
            seed=seed,
            multivariate=True,
            group=True,
            constant_liar=True,
        )


def distribution(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, Choice):
        return CategoricalDistribution(dimension.values)
    if isinstance(dimension.low, int):
        return IntDistribution(dimension.low, int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


class Asha:
    """A trial passes a rung if it would be among the best 1 / `reduction` of the earlier ones (Li et al., 2020)."""

    def __init__(self, settings: Settings, earlier: list[Run]) -> None:
        """The curves of runs that were interrupted must end at their checkpoints."""
        self._percentile = 100 * (1 - 1 / settings.reduction)
        self._objectives = defaultdict[int, dict[int, float]](dict)
        """By rung, and then by trial."""
        self._decisions: dict[tuple[int, int], bool] = {}
        for run in earlier:
            if run.state == "failed":
                continue
            for rung, objective in rung_objectives(run, settings).items():
                self.passes(run.number, rung, objective)

    def passes(self, trial: int, rung: int, objective: float) -> bool:
        """A trial that comes to a rung again, after its worker died, gets the same answer."""
        if (trial, rung) not in self._decisions:
            earlier = [*self._objectives[rung].values()]
            self._decisions[trial, rung] = not earlier or bool(objective >= np.percentile(earlier, self._percentile))
            self._objectives[rung][trial] = objective
        return self._decisions[trial, rung]

    def forget(self, trial: int) -> None:
        """A trial that has failed cannot win, so no other needs to beat it."""
        for objectives in self._objectives.values():
            objectives.pop(trial, None)


class Sampling:
    """Gives the next trial to the arm that has had least. It hears of every run as it starts, trains and ends."""

    def __init__(
        self,
        space: Space,
        settings: Settings,
        runs: list[Run],
        leaders: Sequence[Params] = (),
        searches: Sequence[RowSearch] = (),
        is_affordable: Callable[[Params], bool] = bool,
    ) -> None:
        """The `leaders` go first, and then what the settings enqueue. A row begins with its method's values."""
        self._settings, self._budget = settings, Budget(settings, space, runs, searches)
        self._studies: dict[Arm, Study] = {}
        searched = [{name: each[name] for name in space.searched if name in each} for each in leaders]
        enqueued = [*searched, *(settings.enqueue or [])]
        for arm, own in self._budget.spaces.items() if searches or not settings.is_grid else ():
            fitting = [given for given in (_usual_values(own) if searches else enqueued) if _fits(given, own)]
            trials = _AS_FOR_A_ROW if searches else self._budget.quota
            self._studies[arm] = Study(own, settings, self._budget.trials_of(arm), fitting, trials, is_affordable)
        self._exhausted: set[Arm] = set()
        self._rungs = defaultdict[Arm, Asha](lambda: Asha(settings, []))
        for arm in {arm_of(run, settings) for run in runs if run.role == self._budget.role}:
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

    def propose_candidate(self, number: int) -> tuple[Params, Proposer, Arm, int] | None:
        """Also return its arm and its turn there, so that no other row has a say in what a row tries."""
        for arm in self._open_arms:
            turn = len(self._budget.trials_of(arm))
            if proposal := self._studies[arm].ask(number, turn):
                return *proposal, arm, turn
            self._exhausted.add(arm)
        return None

    def passes(self, trial: Run, rung: int, objective: float) -> bool:
        return self._rungs[arm_of(trial, self._settings)].passes(trial.number, rung, objective) or trial.is_retrained

    def hear(self, run: Run) -> None:
        self._budget.count(run)
        arm = arm_of(run, self._settings)
        if (run.role, run.state) == (self._budget.role, "failed"):
            self._rungs[arm].forget(run.number)
        study = self._studies.get(arm)
        if study and run.role == self._budget.role and run.state != "running":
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


def _usual_values(space: Space) -> list[Params]:
    """Return those of each method's own values that lie in the space."""
    presets = space.baselines()
    inside = [
        {name: each[name] for name in space.searched if each.get(name) is not None and space.holds(name, each[name])}
        for each in presets
    ]
    return [*filter(None, inside)]


def _fits(given: Params, space: Space) -> bool:
    """Tell whether a space has a configuration with all of these values."""
    is_inside = all(space.holds(name, value) for name, value in given.items())
    return is_inside and given.keys().isdisjoint(space.narrowed(given).idle())
