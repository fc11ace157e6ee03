"""Paths as users type them, and pretune's own."""

import os
from pathlib import Path

PACKAGE = Path(__file__).parent


def user_path(typed: str | Path) -> Path:
    """Return the absolute path. Unlike `Path.expanduser`, this leaves `~name` alone if there is no such user."""
    return Path(os.path.expanduser(typed)).resolve()  # noqa: PTH111


def with_slashes(typed: str, beside: Path | None = None) -> str:
    """Read the backslashes of a path that was written on Windows, unless there is a file of that very name."""
    exists = any(os.path.exists(folder / typed) for folder in (beside or Path(), Path()))  # noqa: PTH110
    return typed if exists else typed.replace("\\", "/")
