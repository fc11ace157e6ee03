"""Whether a GPU can be used, where the frozen towers run, in which precision, and how their matrix products are done.

On x86, torch sends float32 products to MKL, which runs at about half of oneDNN's rate on AMD's processors.
Nearly all of pretune's time goes into these products, so they are sent to oneDNN, which torch also ships.
"""

import os
import platform
import shutil
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pretune.backbone.names import DEVICE, DEVICES_OWN, INT8, Precisions
from pretune.errors import InputError, cause_of, is_out_of_memory
from pretune.results import Provenance

_TYPICAL_ROWS = 256
_ROUNDING = 1e-4


@cache
def gpu_fault() -> str | None:
    """Return why torch cannot compute on a card, or `None` if it can. A card that is only full raises."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():  # which only warns of an old driver
            return cause_of(str(caught[0].message)) if caught else "torch finds no card"
        try:
            ones = torch.ones(8, 8, device="cuda")
            (ones @ ones).sum().item()
        except RuntimeError as error:  # a card that is older than the wheel's kernels passes for available
            if is_out_of_memory(error):
                raise
            return f"torch {torch.__version__} cannot run on it ({cause_of(error)})"
    return None


@cache
def mac_gpu_fault() -> str | None:
    """Return why a Mac's GPU cannot encode images, or `None` if it agrees with the CPU on all that a tower does."""
    if not torch.backends.mps.is_available():
        return "torch finds none"
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator) for shape in ((2, 3, 200, 200), (768, 3, 16, 16), (768, 768))]
    try:
        found = _like_a_tower(*(each.to("mps") for each in inputs)).cpu()
    except Exception as error:  # an operation that this system lacks, in whichever way torch says so
        return f"torch {torch.__version__} cannot run on it ({cause_of(error)})"
    expected = _like_a_tower(*inputs)
    return None if (found - expected).norm() <= _ROUNDING * expected.norm() else "its results differ from the CPU's"


def _like_a_tower(pixels: Tensor, patches: Tensor, weight: Tensor) -> Tensor:
    pixels = functional.interpolate(pixels, (224, 224), mode="bicubic")
    tokens = functional.layer_norm(functional.conv2d(pixels, patches, stride=16).flatten(2).mT, (768,))
    heads = functional.linear(tokens, weight / 768**0.5).unflatten(2, (12, 64)).transpose(1, 2)
    attended = functional.scaled_dot_product_attention(heads, heads.flip(2), heads)
    return functional.gelu(attended) + functional.silu(attended)


def has_a_card() -> bool:
    """Tell whether the user has reason to expect a GPU, whatever torch thinks."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and bool(torch.cuda.device_count() or shutil.which("nvidia-smi"))


def local_cards() -> int:
    return 0 if gpu_fault() else torch.cuda.device_count()


def is_a_mac() -> bool:
    return platform.system() == "Darwin"


def uses_gpu(device: str, fault: str | None, note: Callable[[str], None], *, is_expected: bool) -> bool:
    """Settle a `device` of auto or cuda, and say why if a GPU that `is_expected` goes unused."""
    remedy = "Install a torch that suits the card and its driver (pytorch.org/get-started)"
    if fault and device == "cuda" and is_a_mac():
        raise InputError("device: a Mac has no cuda. Leave that out, and its own GPU encodes the images.")
    if fault and device == "cuda":
        raise InputError(f"device: cuda cannot be used: {fault}. {remedy}, or use --device cpu.")
    if fault and is_expected:
        note(f"The GPU cannot be used, so this runs on the CPU: {fault}. {remedy}. --device cpu silences this.")
    return not fault


@dataclass(frozen=True)
class Compute:
    """The device and the precision with which the frozen towers run."""

    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    """Of the frozen matrix products. Everything that is trained stays in float32."""
    image_precision: str | None = None
    """That in which images get their frozen features, if it is another."""
    has_mac_gpu: bool = False
    """Whether images get those features there. All else stays on the CPU, whose small steps it would not speed up."""

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def precisions(self) -> Precisions:
        return Precisions(self.precision, self.image_precision or self.precision)

    @property
    def for_images(self) -> "Compute":
        """What a frozen image tower computes with. Whatever it cannot do in int8, it does in float32."""
        precision = self.image_precision or self.precision
        return Compute(self.device, torch.float32 if precision == INT8 else getattr(torch, precision))

    @property
    def for_own_layers(self) -> "Compute":
        """The same for a tower in pretune's layers, which alone are known to suit a Mac's GPU."""
        return Compute("mps") if self.has_mac_gpu and self.precisions.image == "float32" else self.for_images

    @property
    def name(self) -> str:
        if self.device == "cuda":
            return torch.cuda.get_device_name()
        return "the CPU, and this Mac's GPU for encoding" if self.has_mac_gpu else "the CPU"

    def stamp(self, provenance: Provenance) -> Provenance:
        """Mark a result as computed here."""
        return replace(provenance, device=self.device, precision=self.precision, image_precision=self.precisions.image)


CPU = Compute()

# Backpropagation keeps about 14 float32 vectors of a tower's width for each token in each layer.
_BYTES_A_CHANNEL = 14 * 4
_CHUNK_BYTES = 1_600_000_000
# Four workers may share a card, and each has its towers there too.
_CARD_SHARE, _FREE_SHARE = 0.15, 0.25


def tokens_a_chunk(width: int, layers: int, compute: Compute) -> int:
    """Return how many tokens may pass through a tower together. Other programs have no say, or rounding would vary."""
    room = int(_CARD_SHARE * card_bytes()) if compute.device == "cuda" else _CHUNK_BYTES
    return room // (_BYTES_A_CHANNEL * width * layers)


@cache
def card_bytes() -> int:
    return torch.cuda.mem_get_info()[1]


def tokens_without_gradients(width: int, compute: Compute) -> int | None:
    """Return how many fit in a GPU's free memory when no activation is kept. A CPU has no need of large passes."""
    if compute.device != "cuda":
        return None
    free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return int(_FREE_SHARE * free) // (_BYTES_A_CHANNEL * width)


def compute_on(device: str | None, note: Callable[[str], None], precisions: Precisions = DEVICES_OWN) -> Compute:
    """Return what this process computes on, given what the user asked for."""
    try:
        device = str(DEVICE.parse(device or "auto"))
    except InputError as error:
        raise InputError(f"device: {error}") from None
    if device == "cpu":
        return best_compute(precisions, gpu=False)
    try:
        fault = gpu_fault()
    except RuntimeError as error:
        raise OSError(f"The GPU has no free memory ({cause_of(error)}). Free some, or use --device cpu.") from error
    uses_gpu(device, fault, note, is_expected=has_a_card())
    if is_a_mac() and (fault := mac_gpu_fault()):
        note(f"This Mac's GPU is not used, so images are encoded on the CPU: {fault}. --device cpu silences this.")
    return best_compute(precisions)


def best_compute(precisions: Precisions = DEVICES_OWN, gpu: bool = True) -> Compute:
    """Return CUDA if there is a GPU that may be used. By default it has mixed precision, and the CPU full precision."""
    device, own = "cpu", "float32"
    if gpu and not gpu_fault():
        device, own = "cuda", "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    text = precisions.text or own
    has_mac_gpu = gpu and is_a_mac() and not mac_gpu_fault()
    return Compute(device, getattr(torch, text), None if precisions.image == text else precisions.image, has_mac_gpu)


@dataclass(frozen=True)
class FrozenLinear:
    """Like `functional.linear`, in the weight's precision."""

    weight: Tensor
    bias: Tensor | None = None
    packs: bool = True
    """Whether to keep a copy in oneDNN's layout for each direction, which suits few rows and a weight that stays."""

    def __call__(self, input: Tensor) -> Tensor:
        if _suits_onednn(self.weight):
            return _OneDnnLinear.apply(input.to(self.weight.dtype), self, self.weight, self.bias)  # type: ignore[no-any-return]
        is_cast_for_us = torch.is_autocast_enabled(input.device.type)
        return functional.linear(input if is_cast_for_us else input.to(self.weight.dtype), self.weight, self.bias)

    @cached_property
    def forwards(self) -> Tensor:
        return _packed(self.weight) if self.packs else self.weight

    @cached_property
    def backwards(self) -> Tensor:
        return _packed(self.weight.T) if self.packs else self.weight.T


class FrozenProducts(TorchFunctionMode):
    """Inside this context, the linear layers of another library's frozen model run as `FrozenLinear`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (linear if func is functional.linear else func)(*args, **(kwargs or {}))


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For a weight that serves once. If it is being trained, it gets its gradient."""
    return FrozenLinear(weight, bias, packs=False)(input)


def product(left: Tensor, right: Tensor) -> Tensor:
    """Like `left @ right`, for two matrices."""
    if left.is_cpu and left.numel() and right.numel() and _suits_onednn(right) and not right.requires_grad:
        return linear(left, right.T)
    return left @ right


def _suits_onednn(weight: Tensor) -> bool:
    is_wanted = bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")
    return is_wanted and weight.is_cpu and onednn_works(weight.dtype)


def is_x86() -> bool:
    """Tell whether the processor has at least AVX2."""
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


@cache
def bfloat16_is_fast() -> bool:
    """oneDNN also emulates bfloat16 on older processors, more slowly than float32."""
    return onednn_works(torch.bfloat16) and torch.cpu._is_avx512_bf16_supported()


@cache
def onednn_works(dtype: torch.dtype) -> bool:
    """The calls are private to torch, and so are tried once on a product that is known."""
    if not (is_x86() and torch.backends.mkldnn.is_available() and dtype in (torch.float32, torch.bfloat16)):
        return False
    try:
        if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            return False
        weight, bias = torch.arange(6, dtype=dtype).view(2, 3), torch.ones(2, dtype=dtype)
        products = [_product(weight, each, bias).tolist() for each in (weight, _packed(weight))]
        if products != [[[6, 15], [15, 51]]] * 2:
            raise ArithmeticError("a product is wrong")
    except Exception as error:
        warnings.warn(f"This torch's oneDNN calls fail ({error}), so slower ones are used.", stacklevel=1)
        return False
    return True


def _packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)  # type: ignore[no-any-return]


def _product(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")  # type: ignore[no-any-return]


class _OneDnnLinear(torch.autograd.Function):
    """Lets gradients through oneDNN's product, which has no derivative of its own."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, layer: FrozenLinear, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The weight and the bias are the layer's own, and are arguments so that autograd sees them."""
        ctx.layer = layer
        if weight.requires_grad:
            ctx.save_for_backward(input)
        return _product(input, layer.forwards, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wants_input, _, wants_weight, wants_bias = ctx.needs_input_grad
        rows = gradient.reshape(-1, gradient.shape[-1])
        of_input = _product(gradient, ctx.layer.backwards, None) if wants_input else None
        of_weight = None
        if wants_weight:
            [input] = ctx.saved_tensors
            of_weight = _product(rows.T, input.reshape(len(rows), -1).T, None)
        return of_input, None, of_weight, rows.sum(dim=0) if wants_bias else None
