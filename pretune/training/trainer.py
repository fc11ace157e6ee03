"""The one training loop. It names no part, and calls their hooks."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pretune.backbone.text_tower import TextTower
from pretune.features.images import Images
from pretune.features.needs import Needs
from pretune.model.prompt import Member, Prompt
from pretune.model.scorer import Candidates, Model, Scorer, adjusted, described_rows
from pretune.parts.core.arguments import CrossEntropy, LabelledBatch, Output, StepSchedule, Towers
from pretune.parts.core.parameter import Params
from pretune.parts.core.part import OptimizerPart, Part, SchedulePart
from pretune.parts.core.registry import BUILT_IN, Registry
from pretune.results import Balanced, DivergedError, EpochScore, FullResult, Predictions
from pretune.seeds import derive_seed
from pretune.training.evaluator import Evaluation, Evaluator
from pretune.training.sharing import SharedPasses, Step, Work, seeded, seeded_work
from pretune.training.task import Task

# A curve's points lie so far apart that validating takes about a tenth of the time.
_TRAINING_A_VALIDATION = 10


class Trainer:
    """Trains one configuration on a task's base classes, on the device that the tower is on."""

    def __init__(
        self,
        params: Params,
        task: Task,
        tower: TextTower,
        seed: int,
        registry: Registry = BUILT_IN,
        candidates: Candidates | None = None,
    ) -> None:
        """Another trainer of the same configuration and classes may lend its base `candidates`."""
        self.params, self.task, self.tower, self.seed = params, task, tower, seed
        self.epoch = 0
        self.epochs: int = params.get("epochs", 0)
        assert registry.knows(params), "a part that is left out would go unnoticed"
        self.parts = registry.parts_of(params)
        self._has_added_parts = any(type(part) in registry.added for part in self.parts)
        self._code = registry.code_of(self.parts)
        self._towers = Towers(tower, task.image_tower, task.frames, task.further_widths)
        device = tower.compute.device
        with seeded(derive_seed(seed, 0), device):
            self.model = Model(self.parts, self._towers, task.classes.base)
        self._trainable = sum(weight.numel() for weight in self.model.parameters() if weight.requires_grad)
        scales_gradients = tower.compute.dtype == torch.float16
        if self.epochs and not (self._has_added_parts or scales_gradients):
            self.model.lighten(self.epochs * self._schedule.steps)
        self.model.to(device)
        for part in self.parts:
            if part.needs().templates:
                text = torch.tensor(task.frozen_text(part), device=device)
                part.frozen_text = adjusted(text, described_rows(task.classes.base, task.described, tower), self.parts)
        self._weights: list[Tensor] = [weight for weight in self.model.parameters() if weight.requires_grad]
        # The usual first scale overflows for several steps, which a run of a few dozen cannot spare.
        self._scaler = torch.GradScaler(device, init_scale=256, enabled=tower.compute.dtype == torch.float16)
        self._labels = torch.tensor(task.train.labels, device=device)
        self._class_sizes = self._labels.bincount(minlength=task.classes.base_count)
        self._views_seen = 0
        self.evaluator = Evaluator(self.model, self.parts, task, self._towers, seed, candidates)
        self._inference_parts = self.parts.for_inference()
        self._can_share = registry.can_share(params) and len(self.evaluator.base_candidates.chunks) == 1

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        optimizer = self.parts.the(OptimizerPart).optimizer_for(self._weights)
        [group] = optimizer.param_groups
        optimizer.param_groups = [
            group | {"params": weights, "lr": factor * group["lr"]} for factor, weights in self._by_rate_factor.items()
        ]
        return optimizer

    @property
    def finished(self) -> bool:
        return self.epoch == self.epochs

    @cached_property
    def epochs_between_points(self) -> int:
        """Validating costs about a step. Or, if each image passes a tower, a third of training on as many images."""
        if images := self.evaluator.images_through_networks:
            return math.ceil(_TRAINING_A_VALIDATION * images / 3 / self._images_an_epoch)
        return math.ceil(_TRAINING_A_VALIDATION / self._schedule.steps)

    def advance(self, *, validate: bool = True) -> EpochScore:
        return SharedPasses(self.tower).finish(self.advancing(validate=validate, shares=False))

    def advancing(self, *, validate: bool, shares: bool) -> Work[EpochScore]:
        """Train an epoch, unless there are none to train."""
        loss = None if self.finished else (yield from self._train_epoch(shares))
        if not validate:
            return EpochScore(self.epoch, loss)
        result = self.evaluator.validate()
        return EpochScore(self.epoch, loss, result.score, result.objective(self.task.objective), result.balanced)

    def step(self, images: Images, labels: Tensor) -> Tensor:
        """Take one optimiser step, and return the loss."""
        scorer, batch = self._begin_step(images, labels)
        output = scorer.score(batch, self.parts.replacements)
        loss = self._loss(output, batch)
        changing_gradients = self.parts.having(Part.gradients)
        self._scaler.scale(loss).backward(retain_graph=bool(changing_gradients))
        for part in changing_gradients:
            part.gradients(output, batch, self._weights, self._gradients_of)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        return loss.detach()

    def _shared_step(self, images: Images, labels: Tensor) -> Work[Tensor]:
        """Do the same, but leave the pass through the text tower, and back, to whoever drives this."""
        (scorer, batch), losses = self._begin_step(images, labels), []

        def loss_of(features: Tensor) -> Tensor:
            losses.append(self._loss(scorer.output(batch.features, functional.normalize(features, dim=-1)), batch))
            return self._scaler.scale(losses[0])

        yield [Step(scorer.candidates.chunks[0], scorer.vectors.context, loss_of)]
        self._scaler.step(self.optimizer)
        self._scaler.update()
        return losses[0].detach()

    def _begin_step(self, images: Images, labels: Tensor) -> tuple[Scorer, LabelledBatch]:
        self.model.train()
        self.evaluator.forget()
        self.optimizer.zero_grad()
        batch = LabelledBatch(images, self.tower.compute.device, labels, self._class_sizes)
        return Scorer(self.model(), self._inference_parts, self.evaluator.base_candidates, self._towers), batch

    def _loss(self, output: Output, batch: LabelledBatch) -> Tensor:
        inputs = CrossEntropy(output.logits, batch.labels)
        for part in self.parts:
            inputs = part.cross_entropy(inputs, batch)
        logits, targets = inputs.logits, inputs.targets
        if output.kept is not None:
            logits, targets = _among(output.kept, logits, targets)
        loss = inputs.weight * functional.cross_entropy(logits, targets)
        for part in self.parts.having(Part.loss):
            loss = loss + part.loss(output, batch)
        return loss

    def finish(self, point: EpochScore, for_unseen: Mapping[str, float] = {}) -> FullResult:
        """Add the test scores and the prompt to a validated point: its own latest, or its folds' with their choices."""
        self.evaluator.settle(for_unseen)
        test = self.evaluator.test()
        return replace(self.result(point, test), prompt=self.prompt().to_bytes())

    def result(self, point: EpochScore, test: Evaluation) -> FullResult:
        assert point.val
        assert point.objective is not None
        assert point.balanced is not None
        balanced = Balanced(point.balanced, test.balanced)
        fitted = (part.fitted[name] for part in self.parts for name in part.learns)
        among_all = np.array(test.among_all.predicted) if test.among_all and self.task.objective == "all" else None
        return FullResult(
            point.val,
            test.score,
            point.objective,
            trainable_parameters=self._trainable + sum(weight.numel() for weight in fitted),
            views=max(min(self._views_seen, len(self._views)), self.evaluator.fitted_views),
            balanced=None if self.task.classes.new else balanced,
            provenance=self.tower.compute.stamp(self.task.provenance),
            cost=self.evaluator.cost,
            chosen=self.parts.chosen(),
            tested=Predictions(np.array(test.predicted), among_all) if test.predicted else None,
        )

    def prompt(self) -> Prompt:
        self.evaluator.scorer(with_new=False)  # which fits the parts
        task, parts = self.task, self.parts.for_inference()
        return Prompt(
            [Member(self.model.tensors(), self.params | self.parts.chosen(), parts.names(), self._code)],
            task.backbone,
            {"base": task.classes.base, "new": task.classes.new},
            task.classes.own,
            task.resize,
            task.frames,
            task.provenance.select_on,
            self.tower.tokenizer.cleans,
            task.pixels,
            task.described if parts.replacements.frozen_features else {},
            grouping=task.grouping,
            precisions=self.tower.compute.precisions,
            encoders=task.encoders if any(part.needs().further for part in parts) else {},
        )

    def save(self) -> dict[str, Any]:
        """Return all that changes in training. Random numbers derive from the epoch, so they need no saving."""
        return {
            "epoch": self.epoch,
            "views_seen": self._views_seen,
            "model": self.model.state_dict(),
            "parts": [part.state for part in self.parts],
            "optimizer": self.optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.epoch, self._views_seen = state["epoch"], state["views_seen"]
        self.evaluator.forget()
        for part, own in zip(self.parts, state["parts"], strict=True):
            part.state = own
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self._scaler.load_state_dict(state["scaler"])

    def _train_epoch(self, shares: bool) -> Work[float]:
        self.epoch += 1
        self.evaluator.forget()
        steps = self._steps(shares=shares and self._can_share)
        losses = yield from seeded_work(steps, derive_seed(self.seed, self.epoch), self.tower.compute.device)
        loss = torch.stack(losses).mean().item()
        if not math.isfinite(loss):
            raise DivergedError(f"Training diverged: its loss became NaN in epoch {self.epoch}. Use a lower lr.")
        for part in self.parts:
            part.after_epoch(self.epoch, self._weights)
        return loss

    def _steps(self, *, shares: bool) -> Work[list[Tensor]]:
        """Take an epoch's steps, and return their losses."""
        views, losses = self._views, list[Tensor]()
        for view, rows in self._schedule.passes(self.epoch):
            self._views_seen = view + 1
            images = views[view % len(views)].take(rows.flatten().tolist())
            batches = images.batches(rows.shape[1], self.tower.compute.device)
            for batch, labels in zip(batches, self._labels[rows], strict=True):
                self._set_rate(self._schedule.rate(self.epoch, len(losses)))
                if shares:
                    losses.append((yield from self._shared_step(batch, labels)))
                else:
                    losses.append(self.step(batch, labels))
        return losses

    @cached_property
    def _views(self) -> list[Images]:
        """Those that it would have on its own. A search's task has as many as its longest configuration needs."""
        return self.task.train.views[: max(self.epochs, Needs.of_all(self.parts.needs()).views)]

    @cached_property
    def _schedule(self) -> StepSchedule:
        labels = torch.tensor(self.task.train.labels)
        return self.parts.the(SchedulePart).schedule(labels, self.task.paced_as or len(labels))

    @property
    def _images_an_epoch(self) -> int:
        return max(len(self._labels), self._schedule.steps * min(self.params["batch_size"], len(self._labels)))

    def _gradients_of(self, loss: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self._scaler.scale(loss), self._weights, retain_graph=True, materialize_grads=True)

    @cached_property
    def _by_rate_factor(self) -> dict[float, list[Tensor]]:
        parts = {part.key(): part for part in self.parts}
        groups = defaultdict[float, list[Tensor]](list)
        for name, weight in self.model.named_parameters():
            if weight.requires_grad:
                key, _, own_name = name.partition(".")
                groups[parts[key].rate_factor(own_name)].append(weight)
        return groups

    def _set_rate(self, rate: float) -> None:
        for group, factor in zip(self.optimizer.param_groups, self._by_rate_factor, strict=True):
            group["lr"] = factor * rate


def _among(kept: Tensor, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cross-entropy's inputs without the classes that a step left out."""
    if targets.dim() == 1:
        return logits[:, kept], torch.searchsorted(kept, targets)
    return logits[:, kept], functional.normalize(targets[:, kept], p=1)
