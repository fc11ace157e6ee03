"""With `average: true`, training ends on a mean of the weights as they stood after each epoch.

The mean is weighted by a Gaussian with its centre at 75% of the epochs, and a standard deviation of 5% of them. A
pruned trial keeps its latest weights.

This is from PromptSRC (Khattak et al., 2023), which fixes the Gaussian at epoch 15 of 20 with a standard deviation of
1. Here it scales with `epochs`, and covers every trained weight.
"""

from pretune.kinds import Flag
from pretune.parts.core.lazy import Tensor, torch
from pretune.parts.core.parameter import Parameter
from pretune.parts.core.part import Part
from pretune.parts.schedule import PAST_WARM_UP


class Average(Part):
    """The average replaces the weights after the last epoch only."""

    name = "average"
    order = 90

    average = Parameter(
        lambda params: params.get("regularizer") == "self",
        "End on a Gaussian average of the weights over the epochs. By default it is on only with regularizer: self.",
        when=PAST_WARM_UP,
        kind=Flag(),
    )

    def after_epoch(self, epoch: int, weights: list[Tensor]) -> None:
        epochs = self.params["epochs"]
        if epoch == 1:
            self.state["means"] = [torch.zeros_like(weight) for weight in weights]
        share = gaussian_weights(epochs)[epoch - 1]
        for mean, weight in zip(self.state["means"], weights, strict=True):
            mean.add_(weight.detach(), alpha=share)
            if epoch == epochs:
                weight.detach().copy_(mean)


def gaussian_weights(epochs: int) -> list[float]:
    """Return each epoch's share: a mean of 15 and a spread of 1 in 20 epochs, and in proportion otherwise."""
    distances = (torch.arange(1, epochs + 1, dtype=torch.float64) - 0.75 * epochs) / (epochs / 20)
    return (-distances.square() / 2).softmax(dim=0).tolist()
