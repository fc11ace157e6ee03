"""How much memory this process may use. In a container or a Slurm job, that is less than the machine has."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limit() -> int:
    return min([int(psutil.virtual_memory().total), *_of_control_groups(), *_of_slurm()])


def _of_control_groups() -> Iterator[int]:
    """A limit on any group above this process's own binds it too."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        top, file = (_GROUPS / "memory", "memory.limit_in_bytes") if controllers else (_GROUPS, "memory.max")
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                yield int((top / group / file).read_text())


def _of_slurm() -> Iterator[int]:
    """Some sites enforce it without control groups. 0 means all of the node."""
    node, core, cores = (
        int(os.environ.get(f"SLURM_{name}", 0)) for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if megabytes := node or core * cores:
        yield megabytes * 2**20
