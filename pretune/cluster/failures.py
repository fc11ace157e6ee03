"""What Ray's errors mean for the work that met them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from pretune.errors import cause_of

if TYPE_CHECKING:
    from ray.exceptions import RayError

ATTEMPTS = 3
"""Work that meets so many failures in a row is taken to be their cause."""

_LESS_MEMORY = "Lower concurrency or batch_size, or raise resources."


@dataclass(frozen=True)
class RunFailure:
    text: str
    may_pass: bool
    """Whether the same work may succeed elsewhere, or beside other neighbours."""
    of_the_node: bool = False
    """Whether any other work would meet it too."""

    @classmethod
    def of(cls, error: "RayError | None") -> Self:
        import torch
        from ray.exceptions import OutOfMemoryError, RayTaskError

        cause = error.cause if isinstance(error, RayTaskError) else error
        # torch has a class of error for a GPU's memory only.
        if isinstance(cause, MemoryError | torch.OutOfMemoryError | OutOfMemoryError) or "allocate memory" in str(
            cause
        ):
            return cls(f"It ran out of memory. {_LESS_MEMORY}", True)
        if isinstance(error, RayTaskError):
            return cls(f"{type(cause).__name__}: {cause_of(error.cause)}.", False)
        if getattr(error, "actor_init_failed", False):
            last_line = str(error).strip().splitlines()[-1].rstrip(".")
            return cls(f"A worker could not start: {last_line}. Every node needs pretune's dependencies.", False, True)
        return cls(f"Its worker process died, perhaps for want of memory. {_LESS_MEMORY}", True)
