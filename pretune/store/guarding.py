"""Keeping a search and other writers apart: whose files a folder holds, and whether its lock is held."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from pretune.errors import InputError
from pretune.ownership import LOG_HEADING, check_replaceable
from pretune.store.folder import (
    LOG_FILE,
    MANIFEST_FILE,
    PREDICTIONS_FILES,
    RECORD_FILE,
    DamageError,
    SearchFolder,
    is_listing,
    is_run_file,
    parse_run,
)
from pretune.store.remote import Storage

_KERNELS_LOCKS = Path("/proc/locks")


def check_folder(folder: SearchFolder, datasets: Iterable[str], storage: Storage | None) -> None:
    """Refuse a round that would overwrite another's files. A foreign `search.json` is refused when it is read."""
    manifest, log = folder.round_path / MANIFEST_FILE, folder.path / LOG_FILE
    listings = [folder.listing_path(dataset) for dataset in datasets]
    runs = (run for run in folder.run_folders() if not _holds_its_record(folder, run))
    strays = [file for run in runs for file in run.rglob("*") if is_run_file(file.name)]
    strays += [path for path in (*folder.role_folders(), *folder.run_folders()) if not path.is_dir()]

    def is_own(file: Path) -> bool:
        if file == manifest:
            return True
        if file == log:
            return _is_own_log(file)
        if file in listings:
            return is_listing(file.read_bytes())
        return _awaits_its_record(folder, file, storage)

    check_replaceable("pretune search", folder.path, [manifest, log, *listings, *strays], is_own)


def _holds_its_record(folder: SearchFolder, run: Path) -> bool:
    try:
        record = parse_run((run / RECORD_FILE).read_bytes(), RECORD_FILE)
    except DamageError:  # such a run is set aside, and so loses nothing
        return folder.manifest() is not None
    except (InputError, OSError):
        return False
    return folder.folder_of(record) == run


def _awaits_its_record(folder: SearchFolder, file: Path, storage: Storage | None) -> bool:
    """A kill may have left files without a record only of a fetched run, or of an earlier release's probe."""
    is_of_a_probe = file.is_relative_to(folder.round_path / "probes") and file.name in PREDICTIONS_FILES
    if is_of_a_probe and folder.manifest():
        return True
    return storage is not None and storage.holds(file)


def _is_own_log(log: Path) -> bool:
    if SearchFolder.latest(log.parent).manifest():
        return True
    heading = LOG_HEADING.encode()
    with log.open("rb") as file:
        return heading.startswith(file.read(len(heading)))


def is_in_use(folder: Path) -> bool:
    """Taking the lock to find out, even briefly, could turn away a search that is starting."""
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
