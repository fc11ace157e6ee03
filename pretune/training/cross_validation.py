"""One configuration as a classifier: validated on folds of its shots, tested once, and fitted to every image."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pretune.backbone.compute import product
from pretune.model.prompt import Calibration
from pretune.model.scorer import final_logits
from pretune.parts.core.arguments import Scored
from pretune.results import Cost, CurvePoint, EpochScore, FullResult, Predictions, Rounded, mean_epoch_score, objective
from pretune.training.choosing import choose_among
from pretune.training.evaluator import Evaluation, evaluate
from pretune.training.sharing import Work, side_by_side
from pretune.training.task import ImageFold, Task, image_folds, with_spare_images
from pretune.training.trainer import Trainer

# The examples that tell unknown images: so many in all, or with many classes so many of each.
_EXAMPLES, _EXAMPLES_A_CLASS = 5000, 8
_HANDICAP_SHARE = 0.5
# Copies say nothing of how near a new image comes. They lie within this cosine distance, or far nearer than the rest.
_COPY, _GAP, _MOST_COPIES = 5e-4, 0.4, 32
_AT_ONCE = 1024
_LOG_TEMPERATURES = (math.log(1e-2), math.log(1e4))

# Of each fold's shots, for the learning curve. It takes only as many folds as hold out so many images.
_SHARES, _CURVE_IMAGES = (1 / 8, 1 / 4, 1 / 2), 1500


def calibration_of(temperature: float, features: Tensor, labels: Tensor, groups: Tensor, marks: Tensor) -> Calibration:
    """The features are those of all the images that the classifier was fitted on."""
    kept = _spread_over_classes(labels)
    examples = features[kept].half()
    handicaps, usual = _handicaps_and_nearness(examples.float(), labels[kept], groups[kept])
    return Calibration(torch.tensor([temperature]), examples, labels[kept], handicaps, usual, marks.flatten().unique())


def fit_temperature(logits: Tensor, labels: Tensor, groups: int) -> float:
    """Return the one under which held-out labels are likeliest (Guo et al., 2017).

    As in Platt's scaling, about one of so many groups is counted for the best wrong class. Otherwise a few images
    without a mistake would make the classifier certain of everything.
    """
    from scipy.optimize import minimize_scalar  # which the workers of other searches need not load

    rivals = logits.scatter(1, labels[:, None], -math.inf).argmax(dim=1)
    doubt = 1 / (groups + 2)

    def loss(log_temperature: float) -> float:
        scores = (logits.double() / math.exp(log_temperature)).log_softmax(dim=1)
        return ((1 - doubt) * functional.nll_loss(scores, labels) + doubt * functional.nll_loss(scores, rivals)).item()

    return math.exp(minimize_scalar(loss, bounds=_LOG_TEMPERATURES, method="bounded").x)


def _spread_over_classes(labels: Tensor) -> Tensor:
    """Return the places of the examples: each class's first before any class's second, in a shuffled order."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    by_class, sizes = shuffled[labels[shuffled].argsort(stable=True)], labels.bincount()
    turns = torch.arange(len(labels)) - (sizes.cumsum(0) - sizes)[labels[by_class]]
    return by_class[turns.argsort(stable=True)][: max(_EXAMPLES, _EXAMPLES_A_CLASS * len(sizes))]


def _handicaps_and_nearness(examples: Tensor, labels: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each example's nearness is what it would be for a new image: its group has no part in the handicaps either."""
    neighbours = []
    for similarities, _ in _similarities(examples, labels, groups):
        closest, at = similarities.max(dim=1)
        neighbours.append((closest, groups[at], similarities.where(groups != groups[at, None], -1).amax(dim=1)))
    closest, closest_group, next_closest = map(torch.cat, zip(*neighbours, strict=True))
    nearness = []
    for similarities, own in _similarities(examples, labels, groups):
        others_closest = closest.where((closest_group != own[:, None]) | (next_closest < 0), next_closest)
        nearness.append((similarities - _HANDICAP_SHARE * others_closest).amax(dim=1))
    return _HANDICAP_SHARE * closest, torch.cat(nearness)


def _similarities(examples: Tensor, labels: Tensor, groups: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield rows of the matrix with their groups. It has -1 within a group, and between features that are copies."""
    ranks = torch.arange(min(_MOST_COPIES, len(examples) - 1))
    batches = (each.split(_AT_ONCE) for each in (examples, labels.bincount()[labels], groups))
    for some, sizes, own in zip(*batches, strict=True):
        distances = (1 - product(some, examples.T)).clamp(min=_COPY)
        nearest = distances.topk(len(ranks) + 1, dim=1, largest=False).values
        # Neighbours before a wide gap are near-copies, unless they are most of the class.
        before_gap = (nearest[:, :-1] < _GAP * nearest[:, 1:]) & (2 * ranks < sizes[:, None] - 1)
        reach = nearest[:, :-1].where(before_gap, _COPY).amax(dim=1, keepdim=True)
        yield (1 - distances).where((distances > reach) & (groups != own[:, None]), -1), own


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
        return replace(point, val=result.score, objective=objective(result.base, None), balanced=result.balanced)

    def finish(self, point: EpochScore) -> FullResult:
        """The prompt has seen every image. No score comes from it."""
        task, final = self._task, self._final
        test_logits, test_labels = self._tested.evaluator.test_logits(), torch.tensor(task.test.labels)
        test = evaluate(test_logits, test_labels, task.classes.base_count)
        temperature = fit_temperature(self._logits, self._labels, len({*task.groups[: len(self._labels)]}))

        plain = final.task.val
        features = final.evaluator.scorer().image_features(plain.views[0]).cpu()
        labels, groups, marks = map(torch.tensor, (plain.labels, task.groups, task.marks))
        if (final.params | final.parts.chosen()).get("unlabelled_weight"):
            marks = torch.cat([marks, torch.tensor(task.unlabelled_marks)])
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
        before = np.cumsum([0, *(len(fold.held_out) for fold in self._folds[:-1])])
        scored_on = self._folds[: int((before < _CURVE_IMAGES).sum())]
        held_out = np.sort(np.concatenate([fold.held_out for fold in scored_on]))
        for share in (*_SHARES, 1):
            folds = [fold.thinned(share, max(1, least)) for fold in scored_on]
            trainers = [self._sibling(fold.task) for fold in folds if share < 1]
            logits = _in_order(trainers, [*map(_scored, trainers)], folds) if trainers else self._logits[held_out]
            result = evaluate(logits, self._labels[held_out], self._task.classes.base_count)
            assert result.base
            images = round(np.mean([len(fold.task.train.labels) for fold in folds]))
            curve[images] = CurvePoint(images, Rounded(result.base.balanced))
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
