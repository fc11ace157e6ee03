"""torch for the parts, imported when first used, so that checking a search file stays instant."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Module", "Tensor", "functional", "nn", "torch"]


class _LazyModule:
    """Stands for a module, which it imports when asked for an attribute."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn
    from torch.nn import Module, functional
else:
    Module = Tensor = Any  # for annotations alone
    torch = _LazyModule("torch")
    nn = _LazyModule("torch.nn")
    functional = _LazyModule("torch.nn.functional")
