"""The base-to-new protocol: each half's images compete among that half's names alone."""

import torch
from torch import Tensor

from pretune.training.scores import HalfResult
from pretune.training.task import Images

IMAGES_AT_ONCE = 8192


def evaluate(
    images: Images, class_features: Tensor, base_count: int, logit_scale: float
) -> tuple[HalfResult | None, HalfResult | None]:
    """Return the results of the base and of the new half, or `None` for a half without images."""
    features = torch.tensor(images.features, device=class_features.device)
    labels = torch.tensor(images.labels, device=class_features.device)
    base, classifier = labels < base_count, logit_scale * class_features
    return (
        _evaluate_half(features[base], labels[base], classifier[:base_count]),
        _evaluate_half(features[~base], labels[~base] - base_count, classifier[base_count:]),
    )


def _evaluate_half(features: Tensor, labels: Tensor, classifier: Tensor) -> HalfResult | None:
    if not len(labels):
        return None
    right, confidence = [], 0.0
    for batch, truth in zip(features.split(IMAGES_AT_ONCE), labels.split(IMAGES_AT_ONCE), strict=True):
        logits = batch @ classifier.T
        right.append(logits.argmax(dim=1) == truth)
        confidence += logits.softmax(dim=1).gather(1, truth[:, None]).sum().item()
    images = labels.bincount()
    hits = labels[torch.cat(right)].bincount(minlength=len(images))
    balanced = (hits.double() / images)[images > 0].mean().item()
    return HalfResult(100 * hits.sum().item() / len(labels), confidence / len(labels), 100 * balanced)
