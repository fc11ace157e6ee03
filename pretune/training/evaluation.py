"""The base-to-new protocol: each half's images compete among that half's names alone, and then among all."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pretune.results import DivergedError, HalfResult, Score, objective, score, tie_broken


@dataclass(frozen=True)
class Evaluation:
    """How a split fared. A half without images has no result."""

    base: HalfResult | None
    new: HalfResult | None
    score: Score
    predicted: list[int]
    """The class that each image was given among its own half's, as a place in all the classes."""
    among_all: HalfResult | None = None

    def objective(self, kind: str = "h") -> float:
        """Return the number to maximise, for a value of the setting `objective`."""
        assert self.base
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
