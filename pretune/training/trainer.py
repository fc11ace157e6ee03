"""The one training loop."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from pretune.backbone.text_tower import TextTower
from pretune.prompts.model import PromptModel
from pretune.prompts.optimizer import MOMENTUM, learning_rate
from pretune.prompts.parameter import Params
from pretune.prompts.regularizers import anchor_loss
from pretune.prompts.saved import Prompt
from pretune.prompts.sentences import prompt_sentences, template_sentences
from pretune.seeds import derive_seed
from pretune.training.evaluation import evaluate
from pretune.training.history import DivergedError, Outcome, Point
from pretune.training.scores import Balanced, HalfResult, objective, score
from pretune.training.task import Images, Task

# Validating costs about as much as a step, so a curve's points lie at least this many steps apart.
_STEPS_BETWEEN_VALIDATIONS = 10


class Trainer:
    """Trains one configuration on a task's base classes, on the device that the tower is on."""

    def __init__(self, params: Params, task: Task, tower: TextTower, seed: int) -> None:
        self.params, self.task, self.tower, self.seed = params, task, tower, seed
        self.epoch = 0
        self.epochs: int = params.get("epochs", 0)
        device = tower.compute.device
        with self._seeded():
            self.model = PromptModel(params, tower).to(device)
        self.optimizer = torch.optim.SGD(
            self.model.parameters(), params.get("lr", 0), MOMENTUM, weight_decay=params.get("weight_decay", 0)
        )
        # The usual first scale overflows for several steps, which a run of a few dozen cannot spare.
        self._scaler = torch.GradScaler(device, init_scale=256, enabled=tower.compute.dtype == torch.float16)
        self._views = torch.tensor(task.train.features, device=device)
        self._labels = torch.tensor(task.train.labels, device=device)

        # Logit adjustment (Menon et al., 2021): given the classes' frequencies, the prompt need not learn them.
        counts = self._labels.bincount(minlength=task.classes.base_count)
        self._log_prior = counts.clamp(min=1).log() if params.get("balance") else torch.zeros_like(counts)

        sentences = prompt_sentences(params, task.classes.names, tower.tokenizer)
        self._base_chunks = tower.prepare(sentences[: task.classes.base_count])
        self._all_chunks = tower.prepare(sentences) if task.classes.new else self._base_chunks
        self._class_features: Tensor | None = None
        self._teacher: Tensor | None = None
        if params.get("regularizer") == "anchor":
            teacher = template_sentences(params["template"], task.classes.base, tower.tokenizer)
            self._teacher = functional.normalize(tower.encode(tower.prepare(teacher)), dim=-1)

    @property
    def finished(self) -> bool:
        return self.epoch == self.epochs

    def advance(self, validate_at: Collection[int] = ()) -> Point:
        """Train an epoch, unless there are none to train. Validate at the given epochs, the last, and a few more."""
        loss = None
        if not self.finished:
            loss = self._train_epoch()
            steps = max(1, len(self._labels) // self.params["batch_size"])
            on_curve = self.epoch % math.ceil(_STEPS_BETWEEN_VALIDATIONS / steps) == 0
            if not (on_curve or self.finished or self.epoch in validate_at):
                return Point(self.epoch, loss)
        base, new = self._evaluate(self.task.val)
        assert base
        return Point(self.epoch, loss, score(base, new), objective(base, new))

    def step(self, features: Tensor, labels: Tensor) -> Tensor:
        """Take one optimiser step on unit image features, and return the loss."""
        self.model.train()
        self._class_features = None
        text = functional.normalize(self.tower.encode(self._base_chunks, self.model()), dim=-1)
        loss = functional.cross_entropy(self.tower.logit_scale * features @ text.T + self._log_prior, labels)
        if self._teacher is not None:
            loss = loss + self.params["regularizer_weight"] * anchor_loss(text, self._teacher)
        self.optimizer.zero_grad()
        self._scaler.scale(loss).backward()
        self._scaler.step(self.optimizer)
        self._scaler.update()
        return loss.detach()

    def class_features(self) -> Tensor:
        """Return the unit text features of all the classes, base and new, as they stand."""
        if self._class_features is None:
            features = self.tower.encode(self._all_chunks, self.model.fold())
            self._require_finite(features, "text features")
            self._class_features = functional.normalize(features, dim=-1)
        return self._class_features

    def outcome(self, point: Point) -> Outcome:
        """Add the test scores to the latest point, which must be a validated one."""
        assert point.val
        assert point.objective is not None
        base, new = self._evaluate(self.task.test)
        balanced = Balanced(round(point.objective, 2), round(base.balanced, 2) if base else None)
        trainable = sum(weight.numel() for weight in self.model.parameters())
        return Outcome(
            point.val,
            score(base, new),
            point.objective,
            trainable,
            views=min(self.epoch, len(self._views)),
            balanced=None if self.task.classes.new else balanced,
            provenance=self.task.provenance,
        )

    def prompt(self) -> Prompt:
        task = self.task
        halves = {"base": task.classes.base, "new": task.classes.new}
        return Prompt(self.model.fold(), self.params, task.backbone, halves, task.resize, task.classes.own)

    def save(self, path: Path) -> None:
        """Write all that changes in training. Random numbers derive from the epoch, so they need no saving."""
        weights = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        torch.save({"epoch": self.epoch, "scaler": self._scaler.state_dict(), **weights}, path)

    def restore(self, path: Path) -> None:
        state = torch.load(path, self.tower.compute.device, weights_only=True)
        self.epoch, self._class_features = state["epoch"], None
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self._scaler.load_state_dict(state["scaler"])

    def _train_epoch(self) -> float:
        self.epoch += 1
        self.optimizer.param_groups[0]["lr"] = learning_rate(self.params["lr"], self.epoch, self.epochs)
        features = self._views[(self.epoch - 1) % len(self._views)]
        count, size = len(self._labels), self.params["batch_size"]
        with self._seeded():
            # As published, a short last batch is dropped unless it is the only one.
            batches = torch.randperm(count).to(features.device).split(size)[: max(1, count // size)]
            loss = torch.stack([self.step(features[batch], self._labels[batch]) for batch in batches]).mean()
        self._require_finite(loss, "loss")
        return loss.item()

    def _evaluate(self, images: Images) -> tuple[HalfResult | None, HalfResult | None]:
        return evaluate(images, self.class_features(), self.task.classes.base_count, self.tower.logit_scale)

    def _require_finite(self, values: Tensor, what: str) -> None:
        if not values.isfinite().all():
            raise DivergedError(f"Training diverged: its {what} became NaN in epoch {self.epoch}. Use a lower lr.")

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """Give this epoch its own random numbers, and leave the caller's as they were."""
        with torch.random.fork_rng(
            devices=[torch.cuda.current_device()] if self.tower.compute.device == "cuda" else []
        ):
            torch.manual_seed(derive_seed(self.seed, self.epoch))
            yield
