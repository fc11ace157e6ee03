"""The unlabelled images that the user names: files, and folders at any depth."""

import os
from collections.abc import Sequence
from pathlib import Path

from pretune.data.dataset import Example
from pretune.data.files import Walker
from pretune.data.inspection import Picture, faults, inspect
from pretune.errors import InputError, bullets
from pretune.runs.observer import Observer


def find_pictures(typed: Sequence[str], observer: Observer, *, skip_broken: bool) -> list[Picture]:
    """Open them all, so that every broken one is named before the model loads. Each keeps the path as typed."""
    names, walker = [], Walker(Path())
    for path in map(os.path.expanduser, typed):
        if not path or not Path(path).exists():
            raise InputError(f"There is no file or folder '{path}'. Give images, or folders that hold them.")
        names += walker.images(str(Path(path))) if Path(path).is_dir() else [path]
    for warning in walker.warnings():
        observer.note(warning)
    if not names:
        raise InputError(f"There are no images in {', '.join(typed)}. Give images, or folders that hold them.")
    pictures = inspect([Example(name, 0, Path()) for name in dict.fromkeys(names)], observer.checking)
    if broken := faults(pictures):
        if not skip_broken or len(broken) == len(pictures):
            remedy = "Restore them" + (", or leave them out with --skip-broken" if len(broken) < len(pictures) else "")
            raise InputError(f"These images cannot be read. {remedy}:{bullets(broken, len(broken))}")
        observer.note(f"Broken images left out: {len(broken)}.{bullets(broken)}")
    return [picture for picture in pictures if not picture.fault]
