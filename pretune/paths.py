"""Paths as users type them."""

import os
from pathlib import Path


def user_path(typed: str | Path) -> Path:
    """Return the absolute path. Unlike `Path.expanduser`, this leaves `~name` alone if there is no such user."""
    return Path(os.path.expanduser(typed)).resolve()  # noqa: PTH111
