"""One configuration as a classifier: validated on folds of its shots, tested once, and fitted to every image."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pretune.model.scorer import final_logits
from pretune.parts.core.arguments import Scored
from pretune.results import Cost, CurvePoint, EpochScore, FullResult, Predictions, mean_epoch_score, objective
from pretune.training.calibrating import calibration_of, fit_temperature
from pretune.training.choosing import choose_among
from pretune.training.evaluation import Evaluation, evaluate
from pretune.training.image_folds import ImageFold, image_folds, with_spare_images
from pretune.training.sharing import Work, side_by_side
from pretune.training.task import Task
from pretune.training.trainer import Trainer

# Of each fold's shots, for the learning curve.
_SHARES = (1 / 8, 1 / 4, 1 / 2)


class CrossValidation:
    """Its trainers go in step, and share their free choices, which are made on all the folds' answers together."""

    def __init__(self, trainer_on: Callable[..., Trainer], task: Task, seed: int) -> None:
        self._trainer_on, self._task = trainer_on, task
        self._tested = trainer_on(task)
        self._folds = image_folds(task, seed)
        self.validated = [self._sibling(fold.task) for fold in self._folds]
        self._final = self._sibling(with_spare_images(task)) if task.spare else self._tested
        self._labels = torch.tensor(task.train.labels)
        self._logits = torch.empty(0)
        """Of each shot, from the trainer that never saw it, as of the latest validation."""

    @property
    def trainers(self) -> list[Trainer]:
        return [*dict.fromkeys([*self.validated, self._tested, self._final])]

    @property
    def cost(self) -> Cost:
        return self._final.evaluator.cost

    def advancing(self, *, validate: bool, shares: bool) -> Work[EpochScore]:
        """Its own trainers always share passes, which repeats exactly as long as no other run joins them."""
        points = yield from side_by_side([each.advancing(validate=False, shares=True) for each in self.trainers])
        point = mean_epoch_score(points)
        if not validate:
            return point
        scored = [*map(_scored, self.validated)]
        device = self._tested.tower.compute.device

        def logits() -> Tensor:
            return _in_order(self.validated, scored, self._folds)

        choose_among(self._tested.parts, logits, self._labels.to(device), unseen=False)
        self._logits = logits().cpu()
        result = self._evaluated(self._logits)
        assert result.base
        return replace(point, val=result.score, objective=objective(result.base, None))

    def finish(self, point: EpochScore) -> FullResult:
        """The prompt has seen every image. No score comes from it."""
        task, final = self._task, self._final
        test_logits, test_labels = self._tested.evaluator.test_logits(), torch.tensor(task.test.labels)
        test = evaluate(test_logits, test_labels, task.classes.base_count)
        temperature = fit_temperature(self._logits, self._labels, len({*task.groups[: len(self._labels)]}))

        plain = final.task.val
        features = final.evaluator.scorer().image_features(plain.views[0]).cpu()
        labels, groups, marks = map(torch.tensor, (plain.labels, task.groups, task.marks))
        calibration = calibration_of(temperature, features, labels, groups, marks)
        prompt = replace(final.prompt(), calibration=calibration)

        logits, labels = torch.cat([self._logits, test_logits]), torch.cat([self._labels, test_labels])
        return replace(
            self._tested.result(point, test),
            fitted_images=len(plain.labels),
            learning_curve=self._learning_curve(),
            prompt=prompt.to_bytes(),
            held_out=_held_out(logits / temperature, labels),
        )

    def _sibling(self, task: Task) -> Trainer:
        trainer = self._trainer_on(task, candidates=self._tested.evaluator.base_candidates)
        for part, own in zip(trainer.parts, self._tested.parts, strict=True):
            part.chosen = own.chosen
        return trainer

    def _evaluated(self, logits: Tensor) -> Evaluation:
        return evaluate(logits, self._labels, self._task.classes.base_count)

    def _learning_curve(self) -> list[CurvePoint]:
        """Only a method without epochs, whose fits take no time, is also validated on fewer shots."""
        if self._tested.epochs or not self._tested.evaluator.fitted_views:
            return []
        curve: dict[int, CurvePoint] = {}
        least = max(part.fewest_rows for part in self._tested.parts)
        for share in (*_SHARES, 1):
            folds = [fold.thinned(share, max(1, least)) for fold in self._folds]
            trainers = self.validated if share == 1 else [self._sibling(fold.task) for fold in folds]
            result = self._evaluated(_in_order(trainers, [*map(_scored, trainers)], folds))
            assert result.base
            images = round(np.mean([len(fold.task.train.labels) for fold in folds]))
            curve[images] = CurvePoint(images, round(result.base.balanced, 2))
        return [*curve.values()]


def _scored(trainer: Trainer) -> list[Scored]:
    return [*trainer.evaluator.scorer().scored(trainer.task.val.views[0])]


def _in_order(trainers: Sequence[Trainer], scored: Sequence[list[Scored]], folds: Sequence[ImageFold]) -> Tensor:
    """Return the folds' final logits, as rows in the order of the shots."""
    pairs = zip(trainers, scored, strict=True)
    logits = torch.cat([final_logits(trainer.parts, batch) for trainer, batches in pairs for batch in batches])
    return logits[np.concatenate([fold.held_out for fold in folds]).argsort()]


def _held_out(logits: Tensor, labels: Tensor) -> Predictions:
    probabilities = logits.softmax(dim=1)
    confidence, predicted = probabilities.max(dim=1)
    of_label = probabilities.gather(1, labels[:, None])[:, 0]
    return Predictions(predicted.numpy(), confidence=confidence.numpy(), of_label=of_label.numpy())
