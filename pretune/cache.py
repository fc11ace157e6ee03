"""What pretune keeps between runs: SQLite files of keys and values, which several processes may fill at once."""

import os
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from pretune.errors import InputError, cause_of
from pretune.paths import user_path

# `PRETUNE_CACHE` may name a folder that holds other things, which `clear` must spare.
_OWN_FILE = re.compile(r"(features|pictures)-v\d+[\w-]*\.sqlite")


@dataclass(frozen=True)
class Cache:
    """An open file of results that are slow to compute. A key keeps the first value that it was given."""

    connection: sqlite3.Connection

    def get(self, key: bytes) -> bytes | None:
        row = self.connection.execute("SELECT value FROM entries WHERE key = ?", (key,)).fetchone()
        return None if row is None else bytes(row[0])

    def add(self, entries: Iterable[tuple[bytes, bytes]]) -> None:
        rows = list(entries)
        with self.connection:
            self.connection.executemany("INSERT OR IGNORE INTO entries VALUES (?, ?)", rows)


@dataclass(frozen=True)
class CacheFile:
    """What `pretune cache` shows of one file. Its fields are those of `cache --json`."""

    path: str
    holds: str
    entries: int | None
    bytes: int


def cache_folder() -> Path:
    return user_path(os.environ.get("PRETUNE_CACHE") or platformdirs.user_cache_dir("pretune"))


@contextmanager
def open_cache(name: str, holds: str) -> Iterator[Cache]:
    """The name carries a version: raise it when a key would get another value. Older files are then left unread."""
    path = cache_folder() / f"{name}.sqlite"
    assert _OWN_FILE.fullmatch(path.name)
    try:
        with suppress(OSError):  # SQLite then fails to open the file
            path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=60)) as connection:
            connection.execute("CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value BLOB NOT NULL)")
            connection.execute("CREATE TABLE IF NOT EXISTS about AS SELECT ? AS holds", (holds,))
            yield Cache(connection)
    except sqlite3.Error as error:
        raise InputError(
            f"The cache {path} cannot be used: {cause_of(error)}. "
            "Delete that file if it is damaged, or set PRETUNE_CACHE to a folder that is writable and has room."
        ) from error


def cache_files() -> list[CacheFile]:
    return [_describe(path) for path in sorted(cache_folder().glob("*.sqlite")) if _OWN_FILE.fullmatch(path.name)]


def clear(files: Iterable[CacheFile]) -> None:
    for file in files:
        for path in (file.path, f"{file.path}-journal"):
            Path(path).unlink(missing_ok=True)


def _describe(path: Path) -> CacheFile:
    try:
        with closing(sqlite3.connect(path, timeout=60)) as connection:
            holds, entries = connection.execute("SELECT holds, (SELECT count(*) FROM entries) FROM about").fetchone()
    except sqlite3.Error as error:
        holds, entries = f"nothing usable: {cause_of(error)}", None
    return CacheFile(str(path), holds, entries, path.stat().st_size)
