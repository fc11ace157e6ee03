"""What pretune keeps between runs: SQLite files, and folders of arrays. Several processes may fill them at once."""

import os
import re
import shutil
import sqlite3
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
import platformdirs

from pretune.atomic import write_atomically
from pretune.errors import InputError, cause_of
from pretune.paths import user_path

# `PRETUNE_CACHE` may name a folder that holds other things, which `clear` must spare.
_OWN_FILE = re.compile(r"(features|pictures|tokens)-v\d+[\w-]*\.sqlite")
_OWN_FOLDER = re.compile(r"(pixels|hidden|towers)-v\d+[\w-]*")
_MARK = ".pretune-in-use-"
_LABEL = "pretune-holds.txt"


@dataclass(frozen=True)
class Cache:
    """An open file of results that are slow to compute. A key keeps the first value that it was given."""

    connection: sqlite3.Connection
    must_keep: bool

    def get(self, key: bytes) -> bytes | None:
        row = self.connection.execute("SELECT value FROM entries WHERE key = ?", (key,)).fetchone()
        return None if row is None else bytes(row[0])

    def discard(self, key: bytes) -> None:
        """Make way for a sound value."""
        with suppress(sqlite3.OperationalError), self.connection:
            self.connection.execute("DELETE FROM entries WHERE key = ?", (key,))

    def add(self, entries: Iterable[tuple[bytes, bytes]]) -> None:
        rows = list(entries)
        try:
            with self.connection:
                self.connection.executemany("INSERT OR IGNORE INTO entries VALUES (?, ?)", rows)
        except sqlite3.OperationalError:
            if self.must_keep:
                raise


@dataclass(frozen=True)
class CacheFile:
    """One file or folder of the cache."""

    path: str
    """Its path."""
    holds: str
    """What it holds, in words."""
    entries: int | None
    """The number of entries in it, or `null` if it cannot be read."""
    bytes: int
    """Its size in bytes."""


def cache_folder() -> Path:
    return user_path(os.environ.get("PRETUNE_CACHE") or platformdirs.user_cache_dir("pretune"))


@contextmanager
def open_cache(name: str, holds: str, *, must_keep: bool = True) -> Iterator[Cache]:
    """The name carries a version: raise it when a key would get another value. Older files are then left unread.

    Unless it `must_keep` what is added, a cache that cannot be written is only read.
    """
    path = cache_folder() / f"{name}.sqlite"
    assert _OWN_FILE.fullmatch(path.name)
    try:
        with suppress(OSError):  # SQLite then fails to open the file
            path.parent.mkdir(parents=True, exist_ok=True)
        try:
            connection = _connect(path, holds)
        except sqlite3.OperationalError:
            if must_keep:
                raise
            connection = _connect(":memory:", holds)
        with closing(connection), cache_in_use():
            yield Cache(connection, must_keep)
    except sqlite3.Error as error:
        raise InputError(
            f"The cache {path} cannot be used: {cause_of(error)}. "
            "Delete that file if it is damaged, or set PRETUNE_CACHE to a folder that is writable and has room."
        ) from error


@contextmanager
def cache_in_use() -> Iterator[None]:
    """Keep `clear` away. The mark is a locked file, and so means nothing once its process has died."""
    mark = cache_folder() / f"{_MARK}{os.getpid()}-{uuid.uuid4().hex[:8]}"
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # a cache that is read-only, or on a disk without locks
            stack.enter_context(filelock.FileLock(mark))
        try:
            yield
        finally:
            stack.close()
            with suppress(OSError):
                mark.unlink()


def _refuse_while_in_use() -> None:
    for mark in cache_folder().glob(f"{_MARK}*"):
        try:
            with filelock.FileLock(mark, timeout=0):
                pass
        except filelock.Timeout:
            process = mark.name.removeprefix(_MARK).partition("-")[0]
            raise InputError(
                f"Another pretune, process {process}, is using {cache_folder()}, so nothing was cleared. "
                "Wait for it or stop it, and run this again."
            ) from None
        mark.unlink(missing_ok=True)


def _connect(place: Path | str, holds: str) -> sqlite3.Connection:
    with ExitStack() as on_failure:
        connection = on_failure.enter_context(closing(sqlite3.connect(place, timeout=60)))
        connection.execute("CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value BLOB NOT NULL)")
        connection.execute("CREATE TABLE IF NOT EXISTS about AS SELECT ? AS holds", (holds,))
        on_failure.pop_all()
    return connection


def label_folder(name: str, holds: str) -> None:
    """Mark a folder as the cache's own."""
    assert _OWN_FOLDER.fullmatch(name)
    if not (label := cache_folder() / name / _LABEL).exists():
        write_atomically(label, holds.encode())


def cache_files() -> list[CacheFile]:
    files = [path for path in sorted(cache_folder().glob("*.sqlite")) if _OWN_FILE.fullmatch(path.name)]
    labelled = (label.parent for label in sorted(cache_folder().glob(f"*/{_LABEL}")))
    return [*map(_describe, files), *(_describe_folder(path) for path in labelled if _OWN_FOLDER.fullmatch(path.name))]


def clear(files: Iterable[CacheFile]) -> None:
    _refuse_while_in_use()
    for file in files:
        if Path(file.path).is_dir():
            shutil.rmtree(file.path)
        for path in (file.path, f"{file.path}-journal"):
            Path(path).unlink(missing_ok=True)


def _describe_folder(path: Path) -> CacheFile:
    sizes = [entry.stat().st_size for entry in os.scandir(path) if entry.name != _LABEL and entry.name[0] != "."]
    return CacheFile(str(path), (path / _LABEL).read_text("utf-8"), len(sizes), sum(sizes))


def _describe(path: Path) -> CacheFile:
    try:
        with closing(sqlite3.connect(path, timeout=60)) as connection:
            holds, entries = connection.execute("SELECT holds, (SELECT count(*) FROM entries) FROM about").fetchone()
    except sqlite3.Error as error:
        holds, entries = f"nothing usable: {cause_of(error)}", None
    return CacheFile(str(path), holds, entries, path.stat().st_size)
