"""One configuration on several data sets and folds at once, an epoch at a time. Its score is their mean."""

import io
from collections.abc import Collection, Mapping
from functools import partial
from statistics import fmean

import torch

from pretune.backbone.text_tower import TextTower
from pretune.parts.core.parameter import Params
from pretune.parts.core.registry import BUILT_IN, Registry
from pretune.training.folds import folds_of
from pretune.training.history import Point, Product
from pretune.training.scores import mean_score
from pretune.training.task import Task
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
    ) -> None:
        """With a `fold_seed`, folds of the base classes give the validation scores.

        Test scores and the prompt then come from one more training on all the base classes, if `whole`.
        If not, there are no test scores, and the prompt is the first fold's.
        """
        self._validated: dict[str, list[Trainer]] = {}
        self._tested: dict[str, Trainer] = {}
        for name, task in tasks.items():
            filled = registry.fill(params, tower.tokenizer, task.template)
            trainer_on = partial(Trainer, filled, tower=tower, seed=seed, registry=registry)
            validated_on = [task] if fold_seed is None else folds_of(task, fold_seed)
            self._validated[name] = [*map(trainer_on, validated_on)]
            self._tested[name] = trainer_on(task) if whole and fold_seed is not None else self._validated[name][0]
        self._lead = next(iter(self._validated.values()))[0]
        self._latest: dict[str, Point] = {}

    @property
    def epoch(self) -> int:
        return self._lead.epoch

    @property
    def finished(self) -> bool:
        return self._lead.finished

    def advance(self, validate_at: Collection[int] = ()) -> Point:
        """Train an epoch, unless there are none to train. Validate at the given epochs, the last, and a few more."""
        epoch = self.epoch + 1
        due = epoch >= self._lead.epochs or epoch in validate_at or epoch % self._lead.epochs_between_points == 0
        for name, trainers in self._validated.items():
            self._latest[name] = _mean([trainer.advance(validate=due) for trainer in trainers])
            if self._tested[name] not in trainers:
                self._tested[name].advance(validate=False)
        return _mean([*self._latest.values()])

    def products(self) -> dict[str, Product]:
        """Return what each data set's training has come to. The latest epoch must have been validated."""
        return {
            name: trainer.product(self._latest[name], _mean_choices(self._validated[name]))
            for name, trainer in self._tested.items()
        }

    @property
    def checkpoint_bytes(self) -> int:
        """About: the weights, and as much again for their momentum."""
        return 2 * sum(weight.nbytes for trainer in self._trainers for weight in trainer.model.parameters())

    def checkpoint(self) -> bytes:
        torch.save([trainer.save() for trainer in self._trainers], file := io.BytesIO())
        return file.getvalue()

    def restore(self, checkpoint: bytes) -> None:
        states = torch.load(io.BytesIO(checkpoint), self._lead.tower.compute.device, weights_only=True)
        for trainer, state in zip(self._trainers, states, strict=True):
            trainer.restore(state)

    @property
    def _trainers(self) -> list[Trainer]:
        trainers = (trainer for each in self._validated.values() for trainer in each)
        return [*dict.fromkeys([*trainers, *self._tested.values()])]


def _mean_choices(trainers: list[Trainer]) -> dict[str, float]:
    choices = [trainer.parts.chosen() for trainer in trainers]
    return {name: fmean(each[name] for each in choices) for name in choices[0]}


def _mean(points: list[Point]) -> Point:
    losses = [point.loss for point in points if point.loss is not None]
    scores = [point.val for point in points if point.val]
    objectives = [point.objective for point in points if point.objective is not None]
    return Point(
        points[0].epoch,
        fmean(losses) if losses else None,
        mean_score(scores) if scores else None,
        fmean(objectives) if objectives else None,
    )
