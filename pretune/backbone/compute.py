"""Where the frozen towers run, and in which precision."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from pretune.backbone.devices import gpu_fault, has_a_card, uses_gpu
from pretune.backbone.names import DEVICE, DEVICES_OWN, Precisions
from pretune.data.provenance import Provenance
from pretune.errors import InputError, cause_of


@dataclass(frozen=True)
class Compute:
    """The device and the precision with which the frozen towers run."""

    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    """Of the frozen matrix products. Everything that is trained stays in float32."""
    image_dtype: torch.dtype | None = None
    """Of the frozen image tower's products, if that is another."""

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def precisions(self) -> Precisions:
        return Precisions(self.precision, self.for_images.precision)

    @property
    def for_images(self) -> "Compute":
        """What the frozen image tower encodes with."""
        return Compute(self.device, self.image_dtype or self.dtype)

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name() if self.device == "cuda" else "the CPU"

    def stamp(self, provenance: Provenance) -> Provenance:
        """Mark a result as computed here."""
        return replace(provenance, device=self.device, precision=self.precision, image_precision=self.precisions.image)


CPU = Compute()

# Backpropagation keeps about 14 float32 vectors of a tower's width for each token in each layer.
_BYTES_A_CHANNEL = 14 * 4
_CHUNK_BYTES = 1_600_000_000
_FREE_SHARE = 0.25  # four workers may share a card


def tokens_a_chunk(width: int, layers: int) -> int:
    """Return how many tokens may pass through a tower together."""
    return _CHUNK_BYTES // (_BYTES_A_CHANNEL * width * layers)


def tokens_without_gradients(width: int, compute: Compute) -> int | None:
    """Return how many fit in a GPU's free memory when no activation is kept. A CPU has no need of large passes."""
    if compute.device != "cuda":
        return None
    free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return int(_FREE_SHARE * free) // (_BYTES_A_CHANNEL * width)


def compute_on(device: str | None, note: Callable[[str], None]) -> Compute:
    """Return what this process computes on, given what the user asked for."""
    try:
        device = str(DEVICE.parse(device or "auto"))
    except InputError as error:
        raise InputError(f"device: {error}") from None
    if device == "cpu":
        return CPU
    try:
        fault = gpu_fault()
    except RuntimeError as error:
        raise OSError(f"The GPU has no free memory ({cause_of(error)}). Free some, or use --device cpu.") from error
    return best_compute(gpu=uses_gpu(device, fault, note, is_expected=has_a_card()))


def best_compute(precisions: Precisions = DEVICES_OWN, gpu: bool = True) -> Compute:
    """Return CUDA if there is a GPU that may be used. By default it has mixed precision, and the CPU full precision."""
    device, own = "cpu", "float32"
    if gpu and not gpu_fault():
        device, own = "cuda", "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    image_dtype = getattr(torch, precisions.image) if precisions.image else None
    return Compute(device, getattr(torch, precisions.text or own), image_dtype)
