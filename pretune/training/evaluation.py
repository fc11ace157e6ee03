"""The base-to-new protocol: each half's images compete among that half's names alone."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pretune.training.history import DivergedError
from pretune.training.scores import HalfResult


def evaluate_half(batches: Iterable[Tensor], labels: Tensor) -> HalfResult | None:
    """Score batches of logits against labels that count from the half's first class. No images give `None`."""
    if not len(labels):
        return None
    choices, confidence, done = [], 0.0, 0
    for batch in batches:
        if not batch.isfinite().all():
            raise DivergedError("Training diverged: its logits became NaN. Use a lower lr.")
        logits, truth = batch.cpu(), labels[done : done + len(batch)]
        choices.append(logits.argmax(dim=1))
        confidence += logits.softmax(dim=1).gather(1, truth[:, None]).sum().item()
        done += len(batch)
    images, predicted = labels.bincount(), torch.cat(choices)
    hits = labels[predicted == labels].bincount(minlength=len(images))
    balanced = (hits.double() / images)[images > 0].mean().item()
    return HalfResult(
        100 * hits.sum().item() / len(labels), confidence / len(labels), 100 * balanced, predicted.tolist()
    )
