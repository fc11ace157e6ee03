"""This process: its cores, the memory that it may use and keeps, and holding Ctrl-C back until a safe moment.

In a container or a Slurm job, it may use less memory than the machine has. Ctrl-C in the middle of a call to MLflow
would leave the database locked.
"""

import ctypes
import os
import platform
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 2**31 - 1


def memory_limit() -> int:
    import psutil  # which no command should wait for at its start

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


def share_cores() -> None:
    """Have torch's threads sleep soon when they wait, unless the user has decided. torch reads this on import.

    By default they spin for milliseconds, and so keep the core from the very thread that they wait for whenever another
    program is busy. Never to spin would slow short steps on an idle machine.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
        os.environ.setdefault("KMP_BLOCKTIME", "0")  # for the OpenMP of Windows and macOS


def keep_freed_memory() -> None:
    """This holds for the whole process, so only pretune's own processes call it."""
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, _KEPT_BYTES)


def release_freed_memory() -> None:
    """Give back what has been kept, when what follows has no use for blocks of those sizes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class UnwindError(Exception):
    """Tune frees its workers on an `Exception`, but not on a `KeyboardInterrupt`."""


@contextmanager
def deferred_interrupts() -> Iterator[Callable[[], None]]:
    """Yield a function that ends the block if an interrupt is being held. A second interrupt is not held."""
    held = False

    def hold(*_: object) -> None:
        nonlocal held
        if held:
            raise KeyboardInterrupt
        held = True

    def safe_point() -> None:
        if held:
            raise UnwindError

    # Not all of `signal.Signals`, which on Windows has events that cannot have a handler.
    interrupting = [each for each in signal.valid_signals() if signal.getsignal(each) is signal.default_int_handler]
    numbers = interrupting if threading.current_thread() is threading.main_thread() else []
    for number in numbers:
        signal.signal(number, hold)
    try:
        with suppress(UnwindError):
            yield safe_point
    finally:
        for number in numbers:
            signal.signal(number, signal.default_int_handler)
    if held:
        raise KeyboardInterrupt
