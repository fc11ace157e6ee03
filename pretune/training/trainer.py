"""The one training loop. It names no part, and calls their hooks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pretune.backbone.text_tower import TextTower
from pretune.features.images import Images
from pretune.features.needs import Needs
from pretune.model.model import Model
from pretune.model.saved import Prompt
from pretune.model.scorer import Candidates, Scorer
from pretune.parts.core.arguments import LabelledBatch, Towers, Vectors
from pretune.parts.core.parameter import Params
from pretune.parts.core.part import Part
from pretune.parts.core.registry import BUILT_IN, Registry
from pretune.seeds import derive_seed
from pretune.training.capture import CapturedStep
from pretune.training.cost import measure
from pretune.training.evaluation import evaluate_half
from pretune.training.history import Cost, DivergedError, Outcome, Point, Product
from pretune.training.scores import Balanced, HalfResult, objective, score
from pretune.training.task import Split, Task

# A curve's points lie so far apart that validating takes about a tenth of the time.
_TRAINING_A_VALIDATION = 10


class Trainer:
    """Trains one configuration on a task's base classes, on the device that the tower is on."""

    def __init__(self, params: Params, task: Task, tower: TextTower, seed: int, registry: Registry = BUILT_IN) -> None:
        self.params, self.task, self.tower, self.seed = params, task, tower, seed
        self.epoch = 0
        self.epochs: int = params.get("epochs", 0)
        assert registry.knows(params), "a part that is left out would go unnoticed"
        self.parts = registry.parts_of(params)
        self._has_added_parts = any(type(part) in registry.added for part in self.parts)
        self._towers = Towers(tower, task.image_tower)
        device = tower.compute.device
        with self._seeded():
            self.model = Model(self.parts, self._towers, task.classes.base).to(device)
        for part in self.parts:
            if part.needs().templates:
                part.frozen_text = torch.tensor(task.frozen_text(part), device=device)
        self._weights: list[Tensor] = [weight for weight in self.model.parameters() if weight.requires_grad]
        # The usual first scale overflows for several steps, which a run of a few dozen cannot spare.
        self._scaler = torch.GradScaler(device, init_scale=256, enabled=tower.compute.dtype == torch.float16)
        self._rate = torch.zeros((), device=device)
        self._labels = torch.tensor(task.train.labels, device=device)
        self._class_sizes = self._labels.bincount(minlength=task.classes.base_count)
        self._halves = [self._candidates(names) for names in (task.classes.base, task.classes.new) if names]
        self._scorers: list[Scorer] | None = None

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        [part] = self.parts.having(Part.optimizer_for)
        return part.optimizer_for(self._weights)

    @property
    def finished(self) -> bool:
        return self.epoch == self.epochs

    @cached_property
    def epochs_between_points(self) -> int:
        """Validating costs about a step. Or, if each image passes a tower, a third of training on as many images."""
        if self.scorers()[0].works_on_each_image:
            return math.ceil(_TRAINING_A_VALIDATION * len(self.task.val.labels) / 3 / len(self._labels))
        return math.ceil(_TRAINING_A_VALIDATION / self._steps_an_epoch)

    def advance(self, *, validate: bool = True) -> Point:
        """Train an epoch, unless there are none to train."""
        loss = None if self.finished else self._train_epoch()
        if not validate:
            return Point(self.epoch, loss)
        base, new = self._evaluate(self.task.val)
        assert base
        return Point(self.epoch, loss, score(base, new), objective(base, new))

    def step(self, images: Images, labels: Tensor) -> Tensor:
        """Take one optimiser step, and return the loss."""
        self.model.train()
        self._scorers = None
        batch = LabelledBatch(images, self.tower.compute.device, labels, self._class_sizes)
        output = self._scorer(self.model(), self._halves[0]).score(batch)

        logits, targets = output.logits, labels
        for part in self.parts:
            logits, targets = part.cross_entropy_inputs(logits, targets, batch)
        loss = functional.cross_entropy(logits, targets)
        for part in self.parts.having(Part.loss):
            loss = loss + part.loss(output, batch)

        self.optimizer.zero_grad()
        changing_gradients = self.parts.having(Part.gradients)
        self._scaler.scale(loss).backward(retain_graph=bool(changing_gradients))
        for part in changing_gradients:
            part.gradients(output, batch, self._weights, self._gradients_of)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        return loss.detach()

    def scorers(self) -> list[Scorer]:
        """Return the prompt as it stands, on the base classes and on any new ones."""
        if self._scorers is None:
            vectors = self.model.final_vectors()
            self._scorers = [self._scorer(vectors, half) for half in self._halves]
        return self._scorers

    def product(self, point: Point) -> Product:
        """Add the test scores and the prompt to the latest point, which must be a validated one."""
        assert point.val
        assert point.objective is not None
        base, new = self._evaluate(self.task.test)
        balanced = Balanced(round(point.objective, 2), round(base.balanced, 2) if base else None)
        outcome = Outcome(
            point.val,
            score(base, new),
            point.objective,
            trainable_parameters=sum(weight.numel() for weight in self._weights),
            views=min(self.epoch, len(self.task.train.views)),
            balanced=None if self.task.classes.new else balanced,
            provenance=self.tower.compute.stamp(self.task.provenance),
            cost=self._cost,
        )
        first_new = self.task.classes.base_count
        of_base, of_new = (iter(half.predicted if half else ()) for half in (base, new))
        predicted = [
            next(of_base) if label < first_new else first_new + next(of_new) for label in self.task.test.labels
        ]
        return Product(outcome, self.prompt().to_bytes(), predicted)

    def prompt(self) -> Prompt:
        task, tensors = self.task, self.model.tensors()
        halves = {"base": task.classes.base, "new": task.classes.new}
        return Prompt(
            tensors,
            self.params,
            task.backbone,
            halves,
            task.classes.own,
            task.resize,
            task.frames,
            task.provenance.select_on,
            self.tower.tokenizer.cleans,
            task.pixel_range,
            self.parts.for_inference().names(),
        )

    def save(self) -> dict[str, Any]:
        """Return all that changes in training. Random numbers derive from the epoch, so they need no saving."""
        return {
            "epoch": self.epoch,
            "model": self.model.state_dict(),
            "parts": [part.state for part in self.parts],
            "optimizer": self.optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.epoch, self._scorers = state["epoch"], None
        for part, own in zip(self.parts, state["parts"], strict=True):
            part.state = own
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self._scaler.load_state_dict(state["scaler"])

    def _train_epoch(self) -> float:
        self.epoch += 1
        self._scorers = None
        [schedule] = self.parts.having(Part.learning_rate)
        rate = schedule.learning_rate(self.epoch)
        # A graph reads the rate from the tensor that it was captured with.
        self.optimizer.param_groups[0]["lr"] = self._rate.fill_(rate) if self.tower.compute.graphs else rate
        view = self.task.train.views[(self.epoch - 1) % len(self.task.train.views)]
        with self._seeded():
            rows = torch.stack(self._batches())
            images = view.take(rows.flatten().tolist()).batches(rows.shape[1], self.tower.compute.device)
            loss = torch.stack([*map(self._captured_step or self.step, images, self._labels[rows])]).mean()
        if not loss.isfinite():
            raise DivergedError(f"Training diverged: its loss became NaN in epoch {self.epoch}. Use a lower lr.")
        for part in self.parts:
            part.after_epoch(self.epoch, self._weights)
        return loss.item()

    @cached_property
    def _captured_step(self) -> CapturedStep | None:
        forms = Needs.of_all(self.parts.needs())
        # cuDNN replaces a recurrent layer's dropout state after each epoch's seed, which a graph would not follow.
        reseeded = any(isinstance(module, torch.nn.RNNBase) and module.dropout for module in self.model.modules())
        # A user's hook may do in Python what a graph would do only once.
        suits = not (forms.pixels or forms.patches or reseeded or self._has_added_parts)
        return CapturedStep(self.step) if self.tower.compute.graphs and suits else None

    def _batches(self) -> list[Tensor]:
        """As published, a short last batch is dropped unless it is the only one. A fold passes several times."""
        count, size, batches = len(self._labels), self.params["batch_size"], list[Tensor]()
        while len(batches) < self._steps_an_epoch:
            batches += torch.randperm(count).split(size)[: max(1, count // size)]
        return batches[: self._steps_an_epoch]

    @property
    def _steps_an_epoch(self) -> int:
        return max(1, int((self.task.paced_as or len(self._labels)) // self.params["batch_size"]))

    def _gradients_of(self, loss: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self._scaler.scale(loss), self._weights, retain_graph=True, materialize_grads=True)

    def _candidates(self, names: list[str]) -> Candidates:
        return Candidates.of(names, self.task.classes.base, self.parts, self.tower)

    def _scorer(self, vectors: Vectors, candidates: Candidates) -> Scorer:
        return Scorer(vectors, self.parts.for_inference(), candidates, self._towers)

    def _evaluate(self, split: Split) -> tuple[HalfResult | None, HalfResult | None]:
        labels, results = torch.tensor(split.labels), []
        is_new = labels >= self.task.classes.base_count
        for new, scorer in enumerate(self.scorers()):
            rows = (is_new == new).nonzero()[:, 0]
            truth = labels[rows] - new * self.task.classes.base_count
            results.append(evaluate_half(scorer.logits(split.views[0], rows.tolist()), truth))
        return results[0], results[1] if self.task.classes.new else None

    @cached_property
    def _cost(self) -> Cost:
        """Of classifying one more image among all the classes, once all that serves every image is computed."""
        image = self.task.val.views[0].take([0])
        if image.pixels:  # of a video, one frame
            image = replace(image, pixels=[image.pixels[0][:1]])
        scorers = self.scorers()
        if scorers[0].works_on_each_image:  # one pass serves both halves
            scorers = [self._scorer(scorers[0].vectors, self._candidates(self.task.classes.names))]
        own = measure(lambda: [next(scorer.logits(image)) for scorer in scorers])
        forms = scorers[0].needs
        frozen = self.task.frozen_cost if forms.features or forms.patches else Cost()
        return Cost(own.flops + frozen.flops, round(own.milliseconds + frozen.milliseconds, 2))

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """Give this epoch its own random numbers, and leave the caller's as they were."""
        seed, is_cuda = derive_seed(self.seed, self.epoch), self.tower.compute.device == "cuda"
        with torch.random.fork_rng(devices=[torch.cuda.current_device()] if is_cuda else []):
            torch.default_generator.manual_seed(seed)
            if is_cuda:
                torch.cuda.manual_seed(seed)
            yield
