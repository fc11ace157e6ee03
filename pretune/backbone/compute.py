"""Where the frozen towers run, and in which precision."""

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


def tokens_a_chunk(width: int, layers: int) -> int:
    """Return how many tokens may pass through a tower together."""
    return _CHUNK_BYTES // (_BYTES_A_CHANNEL * width * layers)


def best_compute() -> Compute:
    """Return CUDA with mixed precision when there is a GPU, else the CPU in full precision."""
    if not torch.cuda.is_available():
        return CPU
    return Compute("cuda", torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16)
