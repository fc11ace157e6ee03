"""Whether a folder's lock is held. Taking it to find out, even briefly, could turn away a search that is starting."""

import os
import sys
from pathlib import Path

_KERNELS_LOCKS = Path("/proc/locks")


def is_in_use(folder: Path) -> bool:
    try:
        with (folder / ".lock").open("rb") as file:
            return _is_listed(os.fstat(file.fileno()).st_ino) or _would_be_refused(file.fileno())
    except OSError:
        return False


def _is_listed(inode: int) -> bool:
    """Linux lists its own processes' locks. It numbers some devices otherwise than `stat`, so the inode decides."""
    lines = _KERNELS_LOCKS.read_text().splitlines() if _KERNELS_LOCKS.exists() else []
    return any("FLOCK" in line and f":{inode} " in line for line in lines)


def _would_be_refused(descriptor: int) -> bool:
    """On macOS, and on NFS from any machine, the test for a record lock sees this kind too."""
    try:
        if sys.platform == "win32":
            os.read(descriptor, 1)  # there a lock keeps readers out
        else:
            os.lockf(descriptor, os.F_TEST, 0)
    except (BlockingIOError, PermissionError):
        return True
    return False
