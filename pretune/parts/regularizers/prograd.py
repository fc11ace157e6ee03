"""ProGrad's rule (Zhu et al., 2023)."""

from collections.abc import Callable, Sequence

from pretune.parts.core.arguments import Batch, Output
from pretune.parts.core.lazy import Tensor, functional, torch
from pretune.parts.regularizers import Regularizer

# A teacher's gradient this much smaller than the task's, in squared norm, is rounding and has no direction.
_NEGLIGIBLE = 1e-8


class ProGrad(Regularizer):
    """No step may work against agreement with the teacher's predictions."""

    name = "prograd"

    def gradients(
        self, output: Output, batch: Batch, weights: list[Tensor], gradients_of: Callable[[Tensor], Sequence[Tensor]]
    ) -> None:
        teacher = self.teacher_logits(output, batch).softmax(dim=1)
        distillation = functional.cross_entropy(output.logits, teacher)
        for weight, gradient in zip(weights, gradients_of(distillation), strict=True):
            if weight.grad is not None:
                weight.grad = without_conflict(weight.grad, gradient, self.regularizer_weight)


def without_conflict(task: Tensor, teacher: Tensor, weight: float) -> Tensor:
    """Take from the task's gradient the part that works against the teacher's."""
    agreement, size = (task * teacher).sum(), teacher.square().sum()
    conflicts = (agreement < 0) & (size > _NEGLIGIBLE * task.square().sum())
    return task - weight * torch.where(conflicts, agreement / size, 0) * teacher
