"""What a loader hands over from a source library."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from pretune.backbone.image_tower import ImageTower
from pretune.backbone.text_tower import TextTower


class UnsupportedModelError(Exception):
    """The model is of a kind that pretune cannot prompt. The message says in what way."""


@dataclass(frozen=True)
class StockModel:
    """A library's own model beside the towers that were made of it, so that they can be checked against it."""

    model: nn.Module
    text: TextTower
    image: ImageTower
    encode_text: Callable[[str], Tensor]
    """The library's own way from a sentence to its feature, against which `text` is checked."""


def named_weights(modules: Mapping[str, nn.Module], prefix: str = "") -> dict[str, Tensor]:
    """Return the modules' weights and biases under the names that `TextTower` gives them."""
    return {
        f"{prefix}{name}.{kind}": weight.detach()
        for name, module in modules.items()
        for kind, weight in module.named_parameters()
    }
