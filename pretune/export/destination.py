"""The export's folder: an earlier export is replaced whole or not at all, and nothing else in it is touched."""

import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

from pretune.backbone.names import LOCAL
from pretune.ownership import Receipt
from pretune.store.folder import SearchFolder, check_outside_runs


@contextmanager
def replacing(out: Path, expected: Collection[str], backbone: str) -> Iterator[Path]:
    """Yield an empty folder, whose entries then move to `out`. The expected ones are checked before the work.

    The `backbone` may be the copy in an earlier export, which then has to stay.
    """
    inputs = [Path(backbone.removeprefix(LOCAL))] if backbone.startswith(LOCAL) else []
    receipt = Receipt("export", out, inputs)
    check_outside_runs(out)
    _replaceable(receipt, expected)
    with SearchFolder(out).locked():
        work = Path(tempfile.mkdtemp(prefix=".partial-", dir=out))
        new, old = work / "new", work / "old"
        try:
            new.mkdir()
            old.mkdir()
            yield new
            _swap(receipt, new, old)
            shutil.rmtree(old)
        finally:
            shutil.rmtree(new, ignore_errors=True)
            for folder in (old, work):
                with suppress(OSError):  # what could not be moved back stays
                    folder.rmdir()


def _swap(receipt: Receipt, new: Path, old: Path) -> None:
    out, names = receipt.folder, sorted(entry.name for entry in new.iterdir())
    earlier = _replaceable(receipt, names)
    with ExitStack() as undo:
        with receipt.moving_in(new):
            for origin, target, moving in ((out, old, earlier), (new, out, names)):
                for name in moving:
                    undo.callback(_move_back, origin / name, target / name)
                    (origin / name).rename(target / name)
        undo.pop_all()


def _move_back(origin: Path, target: Path) -> None:
    if not origin.exists():
        target.rename(origin)


def _replaceable(receipt: Receipt, names: Iterable[str]) -> list[str]:
    """Return the entries that must give way, each as a whole."""
    earlier = (PurePosixPath(path).parts[0] for path in receipt.names())
    return receipt.check([*names, *earlier])
