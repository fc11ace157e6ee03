"""Image features on disk: one SQLite file for each set of weights and precision."""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import platformdirs
from numpy.typing import NDArray

from pretune.errors import InputError, cause_of
from pretune.paths import user_path

# Raise this when the same key would give other features. Older files are then left unread.
_VERSION = 1

Feature = NDArray[np.float32]


@dataclass(frozen=True)
class FeatureCache:
    connection: sqlite3.Connection

    def get(self, key: bytes) -> Feature | None:
        row = self.connection.execute("SELECT feature FROM features WHERE key = ?", (key,)).fetchone()
        return None if row is None else np.frombuffer(row[0], "<f4")

    def add(self, features: Iterable[tuple[bytes, Feature]]) -> None:
        rows = [(key, feature.astype("<f4").tobytes()) for key, feature in features]
        with self.connection:
            self.connection.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", rows)


@contextmanager
def open_feature_cache(fingerprint: str, precision: str) -> Iterator[FeatureCache]:
    folder = user_path(os.environ.get("PRETUNE_CACHE") or platformdirs.user_cache_dir("pretune"))
    path = folder / f"features-v{_VERSION}-{fingerprint}-{precision}.sqlite"
    try:
        with suppress(OSError):  # SQLite then fails to open the file
            folder.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=60)) as connection:
            connection.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, feature BLOB NOT NULL)")
            yield FeatureCache(connection)
    except sqlite3.Error as error:
        raise InputError(
            f"The feature cache {path} cannot be used: {cause_of(error)}. "
            "Delete that file if it is damaged, or set PRETUNE_CACHE to a folder that is writable and has room."
        ) from error
