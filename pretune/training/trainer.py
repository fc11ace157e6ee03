"""The one training loop."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pretune.backbone.text_tower import Chunk, TextTower
from pretune.features.images import Images
from pretune.prompts import losses
from pretune.prompts.model import Learned, PromptModel
from pretune.prompts.optimizer import MOMENTUM, learning_rate
from pretune.prompts.parameter import Params
from pretune.prompts.requirements import forms_for, widths_of
from pretune.prompts.saved import Prompt
from pretune.prompts.scorer import Pass, Scorer
from pretune.prompts.sentences import prompt_sentences
from pretune.prompts.teacher import template_features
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

    def __init__(self, params: Params, task: Task, tower: TextTower, seed: int) -> None:
        self.params, self.task, self.tower, self.seed = params, task, tower, seed
        self.epoch = 0
        self.epochs: int = params.get("epochs", 0)
        device = tower.compute.device
        with self._seeded():
            self.model = PromptModel(params, tower, widths_of(tower, task.image_tower)).to(device)
        self._weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.SGD(
            self._weights, params.get("lr", 0), MOMENTUM, weight_decay=params.get("weight_decay", 0), fused=True
        )
        for weight in self._weights:  # the fused step would leave these uninitialised if its first one overflowed
            self.optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        # The usual first scale overflows for several steps, which a run of a few dozen cannot spare.
        self._scaler = torch.GradScaler(device, init_scale=256, enabled=tower.compute.dtype == torch.float16)
        self._rate = torch.zeros((), device=device)
        self._labels = torch.tensor(task.train.labels, device=device)
        self._average = [torch.zeros_like(weight) for weight in self._weights if params.get("average")]

        # Logit adjustment (Menon et al., 2021): given the classes' frequencies, the prompt need not learn them.
        counts = self._labels.bincount(minlength=task.classes.base_count)
        self._log_prior = counts.clamp(min=1).log() if params.get("balance") else torch.zeros_like(counts)

        halves = [half for half in (task.classes.base, task.classes.new) if half]
        self._halves = [tower.prepare(prompt_sentences(params, names, tower.tokenizer)) for names in halves]
        self._scorers: list[Scorer] | None = None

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
        scorer = self._scorer(self.model(), self._halves[0])
        student, regularizer = scorer(images), self.params["regularizer"]
        loss = functional.cross_entropy(student.logits + self._log_prior, labels)
        weight = self.params.get("regularizer_weight", 0)
        if regularizer == "anchor":
            loss = loss + weight * losses.anchor_loss(student.text, self._teacher_text)
        elif regularizer == "self":
            loss = loss + weight * losses.consistency_loss(student, self._teacher(scorer, images))
        self.optimizer.zero_grad()
        self._scaler.scale(loss).backward(retain_graph=regularizer == "prograd")
        if regularizer == "prograd":
            self._remove_conflicts(losses.distillation_loss(student, self._teacher(scorer, images)), weight)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        return loss.detach()

    def scorers(self) -> list[Scorer]:
        """Return the prompt as it stands, on the base classes and on any new ones."""
        if self._scorers is None:
            learned = self.model.fold()
            self._scorers = [self._scorer(learned, half) for half in self._halves]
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
        task, tensors = self.task, self.model.fold().tensors()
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
        )

    def save(self) -> dict[str, Any]:
        """Return all that changes in training. Random numbers derive from the epoch, so they need no saving."""
        weights = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict(), "average": self._average}
        return {"epoch": self.epoch, "scaler": self._scaler.state_dict(), **weights}

    def restore(self, state: dict[str, Any]) -> None:
        self.epoch, self._average, self._scorers = state["epoch"], state["average"], None
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self._scaler.load_state_dict(state["scaler"])

    def _train_epoch(self) -> float:
        self.epoch += 1
        rate, self._scorers = learning_rate(self.params.get("lr", 0), self.epoch, self.epochs), None
        # A graph reads the rate from the tensor that it was captured with.
        self.optimizer.param_groups[0]["lr"] = self._rate.fill_(rate) if self.tower.compute.graphs else rate
        view = self.task.train.views[(self.epoch - 1) % len(self.task.train.views)]
        with self._seeded():
            rows = torch.stack(self._batches())
            images = view.take(rows.flatten().tolist()).batches(rows.shape[1], self.tower.compute.device)
            loss = torch.stack([*map(self._captured_step or self.step, images, self._labels[rows])]).mean()
        if not loss.isfinite():
            raise DivergedError(f"Training diverged: its loss became NaN in epoch {self.epoch}. Use a lower lr.")
        if self._average:
            self._update_average()
        return loss.item()

    @cached_property
    def _captured_step(self) -> CapturedStep | None:
        forms = forms_for([self.params], training=True)
        # cuDNN replaces a recurrent layer's dropout state after each epoch's seed, which a graph would not follow.
        reseeded = any(isinstance(module, torch.nn.RNNBase) and module.dropout for module in self.model.modules())
        suits = not (forms.pixels or forms.patches or reseeded)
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

    def _update_average(self) -> None:
        """The average replaces the weights after the last epoch only."""
        share = losses.gaussian_weights(self.epochs)[self.epoch - 1]
        for mean, weight in zip(self._average, self._weights, strict=True):
            mean.add_(weight.detach(), alpha=share)
            if self.finished:
                weight.detach().copy_(mean)

    def _remove_conflicts(self, teacher_loss: Tensor, strength: float) -> None:
        gradients = torch.autograd.grad(self._scaler.scale(teacher_loss), self._weights, materialize_grads=True)
        for weight, gradient in zip(self._weights, gradients, strict=True):
            if weight.grad is not None:
                weight.grad = losses.without_conflict(weight.grad, gradient, strength)

    def _teacher(self, scorer: Scorer, images: Images) -> Pass:
        features = scorer.frozen_features(images)
        return Pass(features, self._teacher_text, self.tower.logit_scale * features @ self._teacher_text.T)

    @cached_property
    def _teacher_text(self) -> Tensor:
        if self.params["ensemble"]:
            return torch.tensor(self.task.ensemble, device=self.tower.compute.device)
        return template_features([self.params["template"]], self.task.classes.base, self.tower)

    def _scorer(self, learned: Learned, classes: list[Chunk]) -> Scorer:
        return Scorer(learned, self.params, classes, self.tower, self.task.image_tower)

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
        image, forms = self.task.val.views[0].take([0]), forms_for([self.params], training=False)
        if image.pixels:  # of a video, one frame
            image = replace(image, pixels=[image.pixels[0][:1]])
        scorers = self.scorers()
        if scorers[0].works_on_each_image:  # one pass serves both halves
            sentences = prompt_sentences(self.params, self.task.classes.names, self.tower.tokenizer)
            scorers = [self._scorer(scorers[0].learned, self.tower.prepare(sentences))]
        own = measure(lambda: [scorer(image) for scorer in scorers])
        frozen = self.task.frozen_cost if forms.features or forms.patches else Cost()
        return Cost(own.flops + frozen.flops, round(own.milliseconds + frozen.milliseconds, 2))

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """Give this epoch its own random numbers, and leave the caller's as they were."""
        with torch.random.fork_rng(
            devices=[torch.cuda.current_device()] if self.tower.compute.device == "cuda" else []
        ):
            torch.manual_seed(derive_seed(self.seed, self.epoch))
            yield
