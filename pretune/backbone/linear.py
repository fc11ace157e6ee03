"""Products with frozen weights.

On x86, torch sends float32 products to MKL, which runs at about half of oneDNN's rate on AMD's processors.
Nearly all of pretune's time goes into these products, so they are sent to oneDNN, which torch also ships.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def frozen_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Like `functional.linear`, in the weight's precision, with a gradient to the input alone."""
    if _suits_onednn(weight):
        return _OneDnnLinear.apply(input, weight, bias)  # type: ignore[no-any-return]
    return functional.linear(input.to(weight.dtype), weight, bias)


class FrozenProducts(TorchFunctionMode):
    """Inside this context, the linear layers of another library's frozen model run as `frozen_linear`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (frozen_linear if func is functional.linear else func)(*args, **(kwargs or {}))


def _suits_onednn(weight: Tensor) -> bool:
    usable = _HAS_ONEDNN and bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")
    return usable and weight.is_cpu and weight.dtype == torch.float32


def _product(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")  # type: ignore[no-any-return]


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _product(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradient, ctx.weight.T, None), None, None
