"""One configuration on several data sets and folds at once, an epoch at a time. Its score is their mean."""

import io
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from statistics import fmean

import torch

from pretune.backbone.text_tower import TextTower
from pretune.parts.core.parameter import Params
from pretune.parts.core.registry import BUILT_IN, Registry
from pretune.results import Cost, EpochScore, FullResult, mean_epoch_score
from pretune.training.cross_validation import CrossValidation
from pretune.training.sharing import SharedPasses, Work, side_by_side
from pretune.training.task import Task, folds_of
from pretune.training.trainer import Trainer


class TrainerGroup:
    """The trainers of one run: one for each data set, and for each of its folds."""

    def __init__(
        self,
        params: Params,
        tasks: Mapping[str, Task],
        tower: TextTower,
        seed: int,
        registry: Registry = BUILT_IN,
        *,
        fold_seed: int | None = None,
        whole: bool = True,
        by_data: Mapping[str, Params] = {},
    ) -> None:
        """With a `fold_seed`, folds give the validation scores: folds of pooled images, or else of the classes.

        After folds of the classes, test scores and the prompt come from one more training on them all, if `whole`.
        If not, there are no test scores, and the prompt is the first fold's. A data set with a configuration of its own
        may have fewer epochs, and then waits for the others.
        """
        self._members: dict[str, _Trainers | CrossValidation] = {}
        for name, task in tasks.items():
            filled = registry.fill(by_data.get(name, params), tower.tokenizer, task.template, task.benchmark)
            trainer_on = partial(Trainer, filled, tower=tower, seed=seed, registry=registry)
            if fold_seed is not None and task.validation.folds == "images":
                self._members[name] = CrossValidation(trainer_on, task, fold_seed)
            else:
                self._members[name] = _Trainers(trainer_on, task, fold_seed, whole=whole)
        self._lead = max(self._trainers, key=lambda trainer: trainer.epochs)
        self._latest: dict[str, EpochScore] = {}

    @property
    def epoch(self) -> int:
        return self._lead.epoch

    @property
    def finished(self) -> bool:
        return self._lead.finished

    def advance(self, validate_at: Collection[int] = ()) -> EpochScore:
        return SharedPasses(self._lead.tower).finish(self.advancing(validate_at, shares=False))

    def advancing(self, validate_at: Collection[int], *, shares: bool) -> Work[EpochScore]:
        """Train an epoch, unless there are none to train. Validate at the given epochs, the last, and a few more."""
        epoch = self.epoch + 1
        due = epoch >= self._lead.epochs or epoch in validate_at or epoch % self._lead.epochs_between_points == 0
        points = yield from side_by_side(
            [each.advancing(validate=due, shares=shares) for each in self._members.values()]
        )
        self._latest = dict(zip(self._members, points, strict=True))
        return mean_epoch_score(points)

    def results(self) -> dict[str, FullResult]:
        """Return what each data set's training has come to. The latest epoch must have been validated."""
        return {name: member.finish(self._latest[name]) for name, member in self._members.items()}

    @cached_property
    def cost(self) -> Cost:
        """Of an image among all the classes, on the data set where that is highest. Training does not change it."""
        costs = (member.cost for member in self._members.values())
        return max(costs, key=lambda cost: cost.flops)

    @cached_property
    def checkpoint_bytes(self) -> int:
        """About: the model's state, and as much again for the momentum."""
        return 2 * sum(each.nbytes for trainer in self._trainers for each in trainer.model.state_dict().values())

    def checkpoint(self) -> bytes:
        torch.save([trainer.save() for trainer in self._trainers], file := io.BytesIO())
        return file.getvalue()

    def restore(self, checkpoint: bytes) -> None:
        states = torch.load(io.BytesIO(checkpoint), self._lead.tower.compute.device, weights_only=True)
        for trainer, state in zip(self._trainers, states, strict=True):
            trainer.restore(state)

    @property
    def _trainers(self) -> list[Trainer]:
        """In the order that checkpoints have: those that are validated, and then the others."""
        members = self._members.values()
        validated = (trainer for member in members for trainer in member.validated)
        return [*dict.fromkeys([*validated, *(trainer for member in members for trainer in member.trainers)])]


class _Trainers:
    """One data set's trainers: one alone, or one for each fold of the base classes and perhaps one for them all."""

    def __init__(
        self, trainer_on: Callable[[Task], Trainer], task: Task, fold_seed: int | None, *, whole: bool
    ) -> None:
        self.validated = [*map(trainer_on, [task] if fold_seed is None else folds_of(task, fold_seed))]
        self._tested = trainer_on(task) if whole and fold_seed is not None else self.validated[0]
        self.trainers = [*dict.fromkeys([*self.validated, self._tested])]
        self._trainer_on, self._task = trainer_on, task

    @property
    def cost(self) -> Cost:
        """A fold has fewer classes, and so may cost less than the prompt that it stands for."""
        whole = self._tested if self._tested.task is self._task else self._trainer_on(self._task)
        return whole.evaluator.cost

    def advancing(self, *, validate: bool, shares: bool) -> Work[EpochScore]:
        epochs = [each.advancing(validate=validate and each in self.validated, shares=shares) for each in self.trainers]
        points = yield from side_by_side(epochs)
        return mean_epoch_score(points[: len(self.validated)])

    def finish(self, point: EpochScore) -> FullResult:
        choices = [trainer.parts.chosen() for trainer in self.validated]
        return self._tested.finish(point, {name: fmean(each[name] for each in choices) for name in choices[0]})
