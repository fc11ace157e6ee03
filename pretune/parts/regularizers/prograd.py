"""This is ProGrad's rule (Zhu et al., 2023), which lets no step work against the teacher.

Let g be the gradient of the cross-entropy, and k the gradient of the cross-entropy against the teacher's probabilities.
For each tensor with g·k < 0, the step uses g - *w* (g·k / k·k) k. A *w* above 1 overshoots.

Departures from the paper:

- pretune leaves g alone when k is less than 1e-4 times its size, as happens while the prompt still equals the teacher.
  The published code divides regardless.
- The method `prograd` has CoOp's context of `a photo of a`, and CoOp's templates. Its authors' script, which is for
  ResNet-50, has 16 vectors that start from the teacher's words, and other templates on five data sets.
"""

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
