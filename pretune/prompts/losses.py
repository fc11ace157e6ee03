"""The regularisers' mathematics. All features are unit vectors."""

import torch
from torch import Tensor
from torch.nn import functional

from pretune.prompts.scorer import Pass

_TEXT_WEIGHT, _IMAGE_WEIGHT = 25, 10
# A teacher's gradient this much smaller than the task's, in squared norm, is rounding and has no direction.
_NEGLIGIBLE = 1e-8


def anchor_loss(text: Tensor, teacher: Tensor) -> Tensor:
    """KgCoOp's loss (Yao, Zhang and Xu, 2023): one less the mean cosine."""
    return 1 - (text * teacher).sum(dim=-1).mean()


def consistency_loss(student: Pass, teacher: Pass) -> Tensor:
    """PromptSRC's three losses (Khattak et al., 2023), each a mean over all elements."""
    divergence = functional.kl_div(
        student.logits.log_softmax(dim=1), teacher.logits.log_softmax(dim=1), reduction="none", log_target=True
    )
    text, image = (student.text - teacher.text).abs().mean(), (student.image - teacher.image).abs().mean()
    return _TEXT_WEIGHT * text + _IMAGE_WEIGHT * image + divergence.mean()


def distillation_loss(student: Pass, teacher: Pass) -> Tensor:
    """ProGrad (Zhu et al., 2023) uses only the direction of this loss's gradient."""
    return functional.cross_entropy(student.logits, teacher.logits.softmax(dim=1))


def without_conflict(task: Tensor, teacher: Tensor, weight: float) -> Tensor:
    """ProGrad's rule: take from the task's gradient the part that works against the teacher's."""
    agreement, size = (task * teacher).sum(), teacher.square().sum()
    conflicts = (agreement < 0) & (size > _NEGLIGIBLE * task.square().sum())
    return task - weight * torch.where(conflicts, agreement / size, 0) * teacher


def gaussian_weights(epochs: int) -> list[float]:
    """PromptSRC's weight for each epoch: a mean of 15 and a spread of 1 in 20 epochs, and in proportion otherwise."""
    distances = (torch.arange(1, epochs + 1, dtype=torch.float64) - 0.75 * epochs) / (epochs / 20)
    return (-distances.square() / 2).softmax(dim=0).tolist()
