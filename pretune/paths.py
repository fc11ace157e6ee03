"""Paths as users type them, and writing a file so that a reader or a crash finds it either whole or as it was."""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

PACKAGE = Path(__file__).parent

_PAUSES = (0.01, 0.03, 0.1, 0.3, 1, 3)  # seconds
_PARTIAL = re.compile(r"\.(.+)\.\d+\.partial")


def user_path(typed: str | Path) -> Path:
    """Return the absolute path. Unlike `Path.expanduser`, this leaves `~name` alone if there is no such user."""
    return Path(os.path.expanduser(typed)).resolve()  # noqa: PTH111


def with_slashes(typed: str, beside: Path | None = None) -> str:
    """Read the backslashes of a path that was written on Windows, unless there is a file of that very name."""
    exists = any(os.path.exists(folder / typed) for folder in (beside or Path(), Path()))  # noqa: PTH110
    return typed if exists else typed.replace("\\", "/")


def write_atomically(path: Path, content: bytes) -> None:
    with replacing_atomically(path) as partial:
        partial.write_bytes(content)


@contextmanager
def replacing_atomically(path: Path) -> Iterator[Path]:
    """Yield a place to write to, which then takes that of the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        _replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def partials_in(folder: Path) -> Iterator[tuple[Path, str]]:
    """Yield what writes that were killed have left, each with the name of the file that it was to become."""
    for path in folder.glob(".*.partial"):
        if (found := _PARTIAL.fullmatch(path.name)) and path.is_file():
            yield path, found[1]


def _replace(partial: Path, path: Path) -> None:
    """Windows refuses while another program, such as `status` or a virus scanner, has either file open."""
    pauses = _PAUSES if sys.platform == "win32" else ()
    for pause in pauses:
        try:
            partial.replace(path)
            return
        except PermissionError:
            time.sleep(pause)
    partial.replace(path)


def set_aside(path: Path) -> Path:
    """Rename what is damaged, so that nothing of it is lost when it is made again."""
    names = (path.with_name(f"{path.name}.damaged-{number}") for number in count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))
