"""Everything that a trial trains."""

import torch
from torch import Tensor, nn

from pretune.parts.core.arguments import Towers, Vectors
from pretune.parts.core.part import OptimizerPart, Part, Parts


class Model(nn.Module):
    """Builds the parts' weights, and holds each under its part's key."""

    def __init__(self, parts: Parts, towers: Towers, classes: list[str]) -> None:
        super().__init__()
        self._parts = parts
        self._no_context = torch.empty(0, towers.text_width, device=towers.text.compute.device)
        for part in parts:
            part.weights = part.build(towers, classes)
            if part.weights is not None:
                setattr(self, part.key(), part.weights)

    def lighten(self, steps: int) -> None:
        """Let the parts swap their weights, unless one of them would read what those stand for."""
        parts = self._parts
        if parts.having(Part.gradients, Part.after_epoch) or not parts.the(OptimizerPart).is_linear:
            return
        for part in parts:
            if lighter := part.replacements().lighter_weights:
                part.weights = lighter(steps)
                setattr(self, part.key(), part.weights)

    def forward(self) -> Vectors:
        vectors = Vectors(self._no_context)
        for part in self._parts:
            vectors = part.vectors(vectors)
        return vectors

    def final_vectors(self) -> Vectors:
        """Return the vectors for inference. They may share the model's weights, and so hold until the next step."""
        self.eval()
        with torch.no_grad():
            return self.forward().detached()

    def tensors(self) -> dict[str, Tensor]:
        """Return what a prompt file holds: the vectors, and the tensors of the parts that inference runs."""
        parts = self._parts.for_inference()
        keys = [part.key() for part in parts]
        weights = {name: weight for name, weight in self.state_dict().items() if name.partition(".")[0] in keys}
        fitted = {saved: part.fitted[name] for part in parts for name, saved in fitted_names(part).items()}
        tensors = self.final_vectors().by_name() | weights | fitted
        return {name: tensor.cpu().clone() for name, tensor in tensors.items()}


def fitted_names(part: Part) -> dict[str, str]:
    """Return the name in a prompt file of each tensor that the part's `fit` returns."""
    return {name: f"{part.key()}.fitted.{name}" for name in part.fits}
