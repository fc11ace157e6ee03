"""Where the frozen towers run, and in which precision."""

from dataclasses import dataclass, replace

import torch

from pretune.data.provenance import Provenance


@dataclass(frozen=True)
class Compute:
    """The device and the precision with which the frozen towers run."""

    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    """Of the frozen matrix products. Everything that is trained stays in float32."""
    graphs: bool = False
    """Whether steps are captured in CUDA graphs."""

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def stamp(self, provenance: Provenance) -> Provenance:
        """Mark a result as computed here."""
        return replace(provenance, device=self.device, precision=self.precision)


CPU = Compute()

# Backpropagation keeps about 14 float32 vectors of a tower's width for each token in each layer.
_BYTES_A_CHANNEL = 14 * 4
_CHUNK_BYTES = 1_600_000_000


def tokens_a_chunk(width: int, layers: int) -> int:
    """Return how many tokens may pass through a tower together."""
    return _CHUNK_BYTES // (_BYTES_A_CHANNEL * width * layers)


def best_compute(precision: str | None = None, graphs: bool = False, gpu: bool = True) -> Compute:
    """Return CUDA if there is a GPU that may be used. By default it has mixed precision, and the CPU full precision."""
    if not (gpu and torch.cuda.is_available()):
        return Compute("cpu", getattr(torch, precision or "float32"))
    mixed = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    return Compute("cuda", getattr(torch, precision or mixed), graphs)
