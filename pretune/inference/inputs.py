"""The unlabelled images that the user names: files, and folders at any depth."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pretune.data.dataset import Example
from pretune.data.files import Walker
from pretune.data.inspection import Picture, faults, inspect, remedy_for
from pretune.errors import InputError, bullets
from pretune.observer import Observer

# So many are opened before the model loads. A broken one among them stops the command before its first row.
_OPENED_FIRST = 256


class UnlabelledImages:
    """Opens them a batch at a time, so that the first answers need not wait for the last file."""

    def __init__(self, typed: Sequence[str], observer: Observer, *, skip_broken: bool) -> None:
        self._observer, self._skip_broken = observer, skip_broken
        self._names = _find(typed, observer)
        self._first = open_pictures(self._names[:_OPENED_FIRST])
        self._broken = _faulty(self._first)
        if self._broken and (not skip_broken or len(self._broken) == len(self._names)):
            self._broken += _faulty(open_pictures(self._names[_OPENED_FIRST:]))
            raise self._refusal("These images cannot be read.")

    def batches(self, size: int) -> Iterator[list[Picture]]:
        """Yield the sound ones, with their paths as typed. Broken ones are named at the end."""
        total = len(self._names)
        for start in range(0, total, size):
            self._observer.images("Classifying images", start, total)
            later = open_pictures(self._names[max(start, _OPENED_FIRST) : start + size])
            self._broken += _faulty(later)
            if sound := [picture for picture in (*self._first[start : start + size], *later) if not picture.fault]:
                yield sound
        self._observer.images("Classifying images", total, total)
        if self._broken and (not self._skip_broken or len(self._broken) == total):
            raise self._refusal("These images cannot be read, and so have no rows.")
        if self._broken:
            self._observer.note(f"Broken images left out: {len(self._broken)}.{bullets(faults(self._broken))}")

    def _refusal(self, problem: str) -> InputError:
        broken = self._broken
        skipping = ", or leave them out with --skip-broken" if len(broken) < len(self._names) else ""
        return InputError(f"{problem} {remedy_for(broken)}{skipping}:{bullets(faults(broken), len(broken))}")


def _faulty(pictures: Sequence[Picture]) -> list[Picture]:
    return [picture for picture in pictures if picture.fault]


def open_pictures(paths: Sequence[str]) -> list[Picture]:
    examples = [Example(path, 0, Path()) for path in paths]
    return inspect(examples, lambda *_: None, must_keep=False) if examples else []


def _find(typed: Sequence[str], observer: Observer) -> list[str]:
    names, walker = [], Walker(Path())
    for path in map(os.path.expanduser, typed):
        if not path or not Path(path).exists():
            raise InputError(f"There is no file or folder '{path}'. Give images, or folders that hold them.")
        names += walker.images(str(Path(path))) if Path(path).is_dir() else [path]
    for warning in walker.warnings():
        observer.note(warning)
    if not names:
        raise InputError(f"There are no images in {', '.join(typed)}. Give images, or folders that hold them.")
    return [*dict.fromkeys(names)]
