"""The error for bad input, and help with wording its message."""

import difflib
import errno
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

_OUT_OF_MEMORY = ("allocate memory", "out of memory", "_STATUS_ALLOC_FAILED", "ALLOCATION_FAILED")


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the cause and the remedy."""


class UnusableImageError(InputError):
    """An image may be sound, but pretune cannot take it. The message has a remedy, and lacks the file's name."""


def suggest(typed: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or all of them when none is near."""
    names = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(typed.lower(), names, n=1)
    return f"Did you mean '{names[nearest[0]]}'?" if nearest else f"Use one of: {some([*names.values()], 60)}."


def some(items: Sequence[str], limit: int = 5) -> str:
    """List things within a sentence."""
    return ", ".join(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")


def bullets(lines: Sequence[str], limit: int = 50) -> str:
    """Lay out several problems under a heading, one a line."""
    rest = [f"and {len(lines) - limit} more"] if len(lines) > limit else []
    return "".join(f"\n  - {line}" for line in [*lines[:limit], *rest])


def cause_of(error: BaseException | str) -> str:
    """Return one line of a library's error, to quote in a message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def is_out_of_memory(error: BaseException | None) -> bool:
    """Only some of torch's ways to run out have a class of their own. The rest are known by their words."""
    return isinstance(error, MemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY)


@contextmanager
def naming_a_full_disk(path: Path, comfort: str) -> Iterator[None]:
    """Libraries that write files pass the system's words on, in errors of their own."""
    try:
        yield
    except Exception as error:
        if not any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT)):
            raise
        raise OSError(
            f"The disk of {path} is full, or that of the cache or of the temporary folder. Make room, and run the "
            f"same command again. {comfort}"
        ) from error
