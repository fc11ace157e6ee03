"""Training minimises the cross-entropy of the cosine similarities between images and classes.

The similarities are multiplied by the backbone's own frozen scale. SigLIP is trained with this loss too. The shots are
reshuffled every epoch, and a short last batch is dropped unless it is the only one, or `keep_short_batch` is on.

By default the learning rate follows CoOp's schedule. Epoch 1 is a warm-up at `warm_up_rate`. After that, epoch `e` of
`E` runs at `lr / 2 * (1 + cos(pi * (e - 2) / E))`.

With `steps_per_shot`, training follows CLIP-LoRA instead, and takes that many steps for each shot of an average class.
`total_steps` gives the number outright. The rate then falls at every step, on a cosine from `lr` to 1e-6. `epochs` only
cuts the steps into equal parts, rounded up, for validation, pruning and checkpoints. To shorten such a run, lower the
number of steps.

Even the same images do not give the papers' exact figures, since the order of batches, the crops and the first weights
come from other random numbers.
"""

import math
from dataclasses import dataclass

from pretune.kinds import Integer, Real
from pretune.parts.core.arguments import StepSchedule
from pretune.parts.core.lazy import Tensor, torch
from pretune.parts.core.parameter import Condition, Parameter
from pretune.parts.core.part import SchedulePart

WARM_UP_RATE, LAST_RATE = 1e-5, 1e-6
PAST_WARM_UP = Condition("epochs above 1", ("epochs",), lambda params: params["epochs"] > 1)
_NOT_BY_SHOTS = Condition(
    "epochs above 1 and no steps_per_shot", ("steps_per_shot",), lambda params: params.get("steps_per_shot") == 0
)
_BUDGETS = ("steps_per_shot", "total_steps")
_BY_EPOCHS = Condition("no steps_per_shot or total_steps", _BUDGETS, lambda params: not any(map(params.get, _BUDGETS)))


class Schedule(SchedulePart):
    """The parameters of every trained method."""

    name = "schedule"
    order = 60

    epochs = Parameter(
        50,
        "The number of passes over the training images. With a set number of steps, it is how many equal parts "
        "those are cut into.",
        kind=Integer(1, 10_000),
    )
    lr = Parameter(
        0.002,
        "The learning rate after any warm-up.",
        when=PAST_WARM_UP,
        kind=Real(0, low_allowed=False),
    )
    batch_size = Parameter(32, "The number of images in each training step.", kind=Integer(1, 65_536))
    weight_decay = Parameter(5e-4, "The weight decay, which applies to every trained tensor.", kind=Real(0))
    steps_per_shot = Parameter(
        0,
        "If above 0, training takes so many steps for each shot of a class, without a warm-up.",
        when=PAST_WARM_UP,
        kind=Integer(0, 100_000),
    )
    total_steps = Parameter(
        0,
        "If above 0, training takes so many steps whatever the number of shots, without a warm-up.",
        when=_NOT_BY_SHOTS,
        kind=Integer(0, 100_000_000),
    )
    warm_up_rate = Parameter(WARM_UP_RATE, "The learning rate of the first epoch.", when=_BY_EPOCHS, kind=Real(0))
    keep_short_batch = Parameter(False, "Train on an epoch's short last batch too, as TCP does.", when=_BY_EPOCHS)
    one_class_batches = Parameter(False, "Fill each batch from one class, if every class has that many shots.")

    def schedule(self, labels: Tensor, paced_as: int) -> StepSchedule:
        if self.total_steps or self.steps_per_shot:
            steps = self.total_steps or self.steps_per_shot * shots_a_class(labels.bincount())
            return _ByBudget(self, labels, math.ceil(steps / self.epochs))
        rounded = math.ceil if self.keep_short_batch else math.floor
        return _ByEpochs(self, labels, max(1, rounded(paced_as / self.batch_size)))


@dataclass(frozen=True)
class _ByEpochs:
    """An epoch has one view and one rate. A fold passes over its shots several times in each."""

    schedule: Schedule
    labels: Tensor
    steps: int

    def passes(self, epoch: int) -> list[tuple[int, Tensor]]:
        return [(epoch - 1, rows) for rows in self._shuffles()]

    def rate(self, epoch: int, step: int) -> float:
        return scheduled_rate(epoch, self.schedule.epochs, self.schedule.lr, self.schedule.warm_up_rate)

    def _shuffles(self) -> list[Tensor]:
        shuffles, left = [], self.steps
        while left:
            for batches in self._batches():
                shuffles += [batches[:left]] if left else []
                left -= len(batches[:left])
        return shuffles

    def _batches(self) -> list[Tensor]:
        """Return one pass's whole batches, and any short last one that is kept."""
        size = min(self.schedule.batch_size, len(self.labels))
        rows = torch.randperm(len(self.labels))
        if self.schedule.one_class_batches:
            by_class = [rows[self.labels[rows] == label] for label in self.labels.unique()]
            if min(map(len, by_class)) >= size:
                batches = torch.cat([_whole_batches(own, size) for own in by_class])
                return [batches[torch.randperm(len(batches))]]
        whole = _whole_batches(rows, size)
        rest = rows[whole.numel() :]
        return [whole, rest[None]] if self.schedule.keep_short_batch and len(rest) else [whole]


class _ByBudget(_ByEpochs):
    """Each pass takes the next view, and each step its own rate."""

    def passes(self, epoch: int) -> list[tuple[int, Tensor]]:
        shuffles = self._shuffles()
        return [*enumerate(shuffles, (epoch - 1) * len(shuffles))]

    def rate(self, epoch: int, step: int) -> float:
        return falling_rate((epoch - 1 + step / self.steps) / self.schedule.epochs, self.schedule.lr)


def _whole_batches(rows: Tensor, size: int) -> Tensor:
    return rows[: len(rows) // size * size].view(-1, size)


def shots_a_class(class_sizes: Tensor) -> int:
    """Return the mean, of the classes that have any."""
    return round(class_sizes[class_sizes > 0].double().mean().item())


def scheduled_rate(epoch: int, epochs: int, peak: float, warm_up: float = WARM_UP_RATE) -> float:
    """As published, the cosine starts after the warm-up but has the whole run's period, so it never reaches 0."""
    if epoch == 1:
        return warm_up
    return peak / 2 * (1 + math.cos(math.pi * (epoch - 2) / epochs))


def falling_rate(done: float, peak: float) -> float:
    """Return the rate on a cosine from the peak to `LAST_RATE`, once that share of the steps is done."""
    last = min(peak, LAST_RATE)
    return last + (peak - last) / 2 * (1 + math.cos(math.pi * done))
