"""Where the frozen towers run, and in which precision."""

import ctypes
import platform
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Compute:
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    """Of the frozen matrix products. Everything that is trained stays in float32."""

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")


CPU = Compute()

# Backpropagation keeps about 14 float32 vectors of a tower's width for each token in each layer.
_BYTES_A_CHANNEL = 14 * 4
_CHUNK_BYTES = 1_600_000_000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _KEPT_BYTES = -1, -3, 2**31 - 1


def tokens_a_chunk(width: int, layers: int) -> int:
    """Return how many tokens may pass through a tower together."""
    return _CHUNK_BYTES // (_BYTES_A_CHANNEL * width * layers)


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the system, and so every step would fault its activations' pages in anew."""
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, _KEPT_BYTES)


def best_compute(precision: str | None = None, *, gpu: bool = True) -> Compute:
    """Return CUDA if there is a GPU that may be used. By default it has mixed precision, and the CPU full precision."""
    device = "cuda" if gpu and torch.cuda.is_available() else "cpu"
    if precision or device == "cpu":
        return Compute(device, getattr(torch, precision or "float32"))
    return Compute("cuda", torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16)
