"""What pretune keeps between runs: SQLite files, and folders of arrays. Several processes may fill them at once."""

import os
import re
import sqlite3
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
import platformdirs

from pretune.errors import InputError, cause_of
from pretune.ownership import foreign, refuse
from pretune.paths import partials_in, user_path, write_atomically

# `PRETUNE_CACHE` may name a folder that holds other things, which `clear` must spare.
_OWN_FILE = re.compile(r"(features|pictures|tokens)-v\d+[\w-]*\.sqlite")
_OWN_FOLDER = re.compile(r"(pixels|hidden|towers)-v\d+[\w-]*")
_OWN_ENTRY = re.compile(r"[0-9a-f]{64}|[0-9a-f]{16}\.safetensors")
_OWN_COLUMNS = {("entries", "key"), ("entries", "value"), ("about", "holds")}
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
        if not _has_only_own_tables(connection):
            refuse("the cache", str(cache_folder()), [Path(place).name], "set PRETUNE_CACHE to another folder")
        connection.execute("CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value BLOB NOT NULL)")
        connection.execute("CREATE TABLE IF NOT EXISTS about AS SELECT ? AS holds", (holds,))
        on_failure.pop_all()
    return connection


def _has_only_own_tables(connection: sqlite3.Connection) -> bool:
    columns = connection.execute("SELECT t.name, c.name FROM sqlite_master AS t, pragma_table_info(t.name) AS c")
    return set(columns) <= _OWN_COLUMNS


def label_folder(name: str, holds: str) -> None:
    """Mark a folder as the cache's own."""
    assert _OWN_FOLDER.fullmatch(name)
    if not (label := cache_folder() / name / _LABEL).exists():
        write_atomically(label, holds.encode())


def cache_files() -> list[CacheFile]:
    files = [path for path in sorted(cache_folder().glob("*.sqlite")) if _OWN_FILE.fullmatch(path.name)]
    labelled = (label.parent for label in sorted(cache_folder().glob(f"*/{_LABEL}")))
    return [*map(_describe, files), *(_describe_folder(path) for path in labelled if _OWN_FOLDER.fullmatch(path.name))]


def clear(files: Iterable[CacheFile]) -> list[Path]:
    """Return what was spared among them, because pretune cannot tell that it wrote it."""
    _refuse_while_in_use()
    spared = []
    for path in (Path(file.path) for file in files):
        spared += _clear_folder(path) if (path / _LABEL).exists() else _clear_file(path)
    return spared


def _clear_file(path: Path) -> list[Path]:
    spared = foreign([path], _is_own_database)
    if not spared:
        path.unlink(missing_ok=True)
        Path(f"{path}-journal").unlink(missing_ok=True)
    return spared


def _is_own_database(path: Path) -> bool:
    try:
        with closing(sqlite3.connect(path, timeout=60)) as connection:
            return _has_only_own_tables(connection)
    except sqlite3.Error:
        return False


def _clear_folder(folder: Path) -> list[Path]:
    partials = {path for path, _ in partials_in(folder)}
    entries = {*folder.iterdir()} - {folder / _LABEL}
    spared = foreign(entries, lambda file: file in partials or bool(_OWN_ENTRY.fullmatch(file.name)))
    for entry in entries.difference(spared):
        entry.unlink()
    (folder / _LABEL).unlink()  # last, so that a clearing that was killed can be finished
    if not spared and not folder.is_symlink():
        folder.rmdir()
    return spared


def _describe_folder(path: Path) -> CacheFile:
    sizes = [entry.stat().st_size for entry in os.scandir(path) if _OWN_ENTRY.fullmatch(entry.name)]
    return CacheFile(str(path), (path / _LABEL).read_text("utf-8"), len(sizes), sum(sizes))


def _describe(path: Path) -> CacheFile:
    try:
        with closing(sqlite3.connect(path, timeout=60)) as connection:
            holds, entries = connection.execute("SELECT holds, (SELECT count(*) FROM entries) FROM about").fetchone()
    except sqlite3.Error as error:
        holds, entries = f"nothing usable: {cause_of(error)}", None
    return CacheFile(str(path), holds, entries, path.stat().st_size)
