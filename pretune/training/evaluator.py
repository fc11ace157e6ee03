"""A model between two steps, as inference would find it, and its scores under the base-to-new protocol."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pretune.features.images import Images
from pretune.features.needs import Needs
from pretune.model.ensemble import Ensemble
from pretune.model.scorer import Candidates, Model, Scorer, final_logits
from pretune.parts.core.arguments import Batch, Pool, Shots, Towers
from pretune.parts.core.part import Part, Parts
from pretune.results import Cost, DivergedError, HalfResult, Rounded, Score, objective, score, tie_broken
from pretune.seeds import derive_seed
from pretune.training.choosing import choose
from pretune.training.sharing import seeded
from pretune.training.task import Split, Task, measure


@dataclass(frozen=True)
class Evaluation:
    """How a split fared. A half without images has no result."""

    base: HalfResult | None
    new: HalfResult | None
    score: Score
    predicted: list[int]
    """The class that each image was given among its own half's, as a place in all the classes."""
    among_all: HalfResult | None = None
    penalty: float = 0

    @property
    def balanced(self) -> float | None:
        return Rounded(self.base.balanced) if self.base else None

    def objective(self, kind: str = "h") -> float:
        """Return the number to maximise, for a value of the setting `objective`."""
        assert self.base
        if self.penalty:
            return tie_broken(self.base.balanced - self.penalty, self.base.confidence)
        half = {"base": self.base, "new": self.new, "all": self.among_all}.get(kind)
        return tie_broken(half.accuracy, half.confidence) if half and self.new else objective(self.base, self.new)


def evaluate(logits: Tensor, labels: Tensor, base_count: int) -> Evaluation:
    """Score logits for all the classes, of which the first so many are the base ones."""
    logits, is_base = logits.cpu(), labels < base_count
    base = evaluate_half(logits[is_base, :base_count], labels[is_base])
    new = evaluate_half(logits[~is_base, base_count:], labels[~is_base] - base_count)
    among_all = evaluate_half(logits, labels)
    predicted = torch.zeros_like(labels)
    if base:
        predicted[is_base] = torch.tensor(base.predicted)
    if new:
        predicted[~is_base] = base_count + torch.tensor(new.predicted)
    scores = score(base, new, among_all.accuracy if among_all else None)
    return Evaluation(base, new, scores, predicted.tolist(), among_all)


def evaluate_half(logits: Tensor, labels: Tensor) -> HalfResult | None:
    """Score logits against labels that count from the half's first class. No images give `None`."""
    if not len(labels):
        return None
    if not logits.isfinite().all():
        raise DivergedError("Training diverged: its logits became NaN. Use a lower lr.")
    logits = logits.cpu()
    confidence = logits.softmax(dim=1).gather(1, labels[:, None]).sum().item()
    images, predicted = labels.bincount(), logits.argmax(dim=1)
    hits = labels[predicted == labels].bincount(minlength=len(images))
    balanced = (hits.double() / images)[images > 0].mean().item()
    return HalfResult(
        100 * hits.sum().item() / len(labels), confidence / len(labels), 100 * balanced, predicted.tolist()
    )


def on_base_alone(result: Evaluation, members: Sequence[Scorer], task: Task) -> Evaluation:
    """Finish a validation that saw no new class. A tower's drift is one less the mean cosine to its frozen features."""
    result = replace(result, score=replace(result.score, all=None))
    if not task.validation.drift_penalty:
        return result
    texts, images = torch.tensor(task.texts[task.template,]), task.val.below(task.classes.base_count).views[0]
    drift = 0.0
    for member in members:
        with torch.no_grad():
            drift += _drift(member.shared_text[: len(texts)], texts)
        if member.changes_image_features:
            drift += _drift(member.image_features(images), torch.tensor(images.features))
    return replace(result, penalty=task.validation.drift_penalty * drift / len(members))


def _drift(features: Tensor, frozen: Tensor) -> float:
    return 1 - (features.cpu() * frozen).sum(dim=1).mean().item()


def cost_of(ensemble: Ensemble, task: Task) -> Cost:
    """Return that of classifying one more image among all the classes, once all that serves every image is computed."""
    image = task.val.views[0].take([0])
    # Of a video, one frame.
    pixels = image.pixels and [np.asarray(image.pixels[0])[:1]]
    hidden = {depth: [np.asarray(states[0])[:1]] for depth, states in image.hidden.items()}
    image = replace(image, pixels=pixels, hidden=hidden)
    own, forms = measure(lambda: next(ensemble.logits(image))), ensemble.needs
    frozen, share = task.frozen_cost, float(forms.features or forms.patches)
    if forms.hidden and not share:
        share = max(forms.hidden) / ensemble.members[0].towers.transformer("image").layers
    whole = [own, *(task.further_costs.values() if forms.further else ())]
    flops = sum(each.flops for each in whole) + round(share * frozen.flops)
    return Cost(flops, round(sum(each.milliseconds for each in whole) + share * frozen.milliseconds, 2))


class Evaluator:
    """Scores a trial's model as it stands. Call `forget` whenever its weights change."""

    def __init__(
        self, model: Model, parts: Parts, task: Task, towers: Towers, seed: int, candidates: Candidates | None = None
    ) -> None:
        self._model, self._parts, self._task, self._towers, self._seed = model, parts, task, towers, seed
        self._device = towers.text.compute.device
        self.base_candidates = candidates or self._candidates(task.classes.base)
        self._scorers: dict[bool, Scorer] = {}
        """By whether they have the new classes. They hold until the weights change, as do the choices."""
        self._has_chosen = False
        self._is_fitted = False
        """The fit outlasts a step, unless that changes what it was fitted to."""

    @property
    def fitted_views(self) -> int:
        return min(Needs.of_all(self._parts.needs()).views, len(self._task.train.views))

    @property
    def images_through_networks(self) -> int:
        """How many each validation passes through a network, if any."""
        scorer, task = self._unfitted(self.base_candidates), self._task
        refitted = self.fitted_views * len(task.train.labels) if scorer.changes_image_features else 0
        return len(task.val.labels) + refitted if scorer.works_on_each_image else 0

    def forget(self) -> None:
        self._scorers, self._has_chosen = {}, False

    def scorer(self, *, with_new: bool = True) -> Scorer:
        if with_new not in self._scorers:
            scorer = self._unfitted(self._all_candidates if with_new else self.base_candidates)
            if not self._is_fitted or (self._fit_goes_stale(scorer) and not self._scorers):
                self._fit(scorer)
            self._scorers[with_new] = scorer
        return self._scorers[with_new]

    def validate(self) -> Evaluation:
        """Make the free choices, and then score the images that they were made on."""
        classes, validation = self._task.classes, self._task.validation
        if not validation.has_new_scores:
            result = self._validated(self._task.val, with_new=False, choose_unseen=False)
            return on_base_alone(result, [self.scorer(with_new=False)], self._task) if classes.new else result
        return self._validated(self._task.val, with_new=True, choose_unseen=validation.chooses)

    def settle(self, for_unseen: Mapping[str, float]) -> None:
        """Unless it was validated, make the free choices on base images alone, and take the others as given."""
        if self._has_chosen or not self._parts.chosen():
            return
        for part in self._parts:
            part.chosen |= {name: for_unseen[name] for name in part.chosen if name in for_unseen}
        self._validated(self._task.val.below(self._task.classes.base_count), with_new=False, choose_unseen=False)

    def test(self) -> Evaluation:
        return evaluate(self.test_logits(), torch.tensor(self._task.test.labels), self._task.classes.base_count)

    def test_logits(self) -> Tensor:
        batches = [logits.cpu() for logits in self.scorer().logits(self._task.test.views[0])]
        return torch.cat(batches) if batches else torch.empty(0, len(self._task.classes.names))

    @cached_property
    def cost(self) -> Cost:
        scorer = self.scorer()
        if scorer.works_on_each_image:  # packed as a prediction would pack them
            scorer = replace(scorer, candidates=self._candidates(self._task.classes.names))
        return cost_of(Ensemble([scorer]), self._task)

    def _validated(self, split: Split, *, with_new: bool, choose_unseen: bool) -> Evaluation:
        classes, labels = self._task.classes, torch.tensor(split.labels)
        batches, placed = [*self.scorer(with_new=with_new).scored(split.views[0])], labels.to(self._device)
        choose(self._parts, batches, placed, range(classes.base_count), unseen=False)
        if choose_unseen:
            choose(self._parts, batches, placed, range(classes.base_count, len(classes.names)), unseen=True)
        self._has_chosen = True
        logits = torch.cat([final_logits(self._parts, batch) for batch in batches])
        return evaluate(logits, labels, classes.base_count)

    def _fit(self, scorer: Scorer) -> None:
        train, towers = self._task.train, self._towers
        views = [scorer.image_features(view) for view in train.views[: self.fitted_views]]
        features: Tensor = torch.stack(views) if views else torch.empty(0, len(train.labels), towers.feature_width)
        labels = torch.tensor(train.labels, device=self._device)
        sizes = labels.bincount(minlength=self._task.classes.base_count)
        for part in self._parts.having(Part.fit):
            if part.needs().unlabelled and self._is_fitted:
                continue
            its_views = features[: part.needs().views]
            shots = Shots(its_views, labels, sizes, towers.text.logit_scale, self.base_candidates.frozen_text)
            if part.needs().further:
                shots = replace(shots, further={key: self._further(key, part) for key in self._task.encoders})
            if part.needs().unlabelled:
                assert self._task.unlabelled is not None
                plain, unlabelled = map(self._pool, (train.views[: part.needs().views], [self._task.unlabelled]))
                shots = replace(shots, plain=plain, unlabelled=unlabelled)
            if part.follows_text:
                with torch.no_grad():
                    shots = replace(shots, text=scorer.shared_text[: len(sizes)])
            with seeded(derive_seed(self._seed, "fit"), self._device), torch.enable_grad():
                part.fitted = {name: tensor.detach() for name, tensor in part.fit(shots).items()}
        self._is_fitted = True

    def _further(self, key: str, part: Part) -> Tensor:
        views = self._task.train.views[: max(1, part.needs().views)]
        return torch.from_numpy(np.stack([view.further[key] for view in views])).to(self._device)

    def _pool(self, views: Sequence[Images]) -> Pool:
        def mean(features: list[Tensor]) -> Tensor:
            return functional.normalize(torch.stack(features).mean(dim=0), dim=-1)

        batches = [Batch(view, self._device) for view in views]
        further = {key: mean([each.further[key] for each in batches]) for key in self._task.encoders}
        return Pool(mean([each.features for each in batches]), further)

    def _fit_goes_stale(self, scorer: Scorer) -> bool:
        return scorer.changes_image_features or any(part.follows_text for part in self._parts)

    def _unfitted(self, candidates: Candidates) -> Scorer:
        return Scorer(self._model.final_vectors(), self._parts.for_inference(), candidates, self._towers)

    @cached_property
    def _all_candidates(self) -> Candidates:
        new = self._task.classes.new
        return self.base_candidates.joined(self._candidates(new, trained=False)) if new else self.base_candidates

    def _candidates(self, names: list[str], *, trained: bool = True) -> Candidates:
        trained_on = self._task.classes.base if trained else []
        return Candidates.of(names, trained_on, self._parts, self._towers.text, self._task.described)
