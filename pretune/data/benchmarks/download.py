"""`pretune data NAME --download` fetches what a benchmark's folder lacks.

It checks each file's SHA-256, unpacks it aside, and then moves it into place. It ends by saying what is still missing
and where to put it. An archive that you have saved in the benchmark's folder is used instead of a download. An
interrupted download starts over.

The addresses and checksums are in `pretune/data/benchmarks/catalogue.toml`. Split files come from the copies in
`linzhiqiu/cross_modal_adaptation` on GitHub. No checksum is known for those of Food101 and SUN397, so they are only
parsed. Each data set has its own terms of use.
"""

import hashlib
import http.client
import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

from pretune.data.benchmarks import Benchmark, Download
from pretune.data.benchmarks.layouts import absence, missing_parts, read_split_file
from pretune.errors import InputError, cause_of
from pretune.ownership import check_replaceable, nothing_is_own

DownloadProgress = Callable[[str, int, int | None], None]
"""Takes what is being done, the bytes so far, and the bytes in all if they are known."""

_TIMEOUT_SECONDS = 60
_SCRATCH = ".pretune-download-"
_PIECE = 1 << 20


def download_benchmark(benchmark: Benchmark, progress: DownloadProgress) -> None:
    """Fetch what the benchmark's folder lacks, and say what to put where if that leaves it short."""
    folder, failures = benchmark.home(), []
    for download in benchmark.downloads:
        try:
            _install(download, folder, progress)
        except InputError as error:
            failures.append(str(error))
    if failures:
        raise InputError("\n".join(failures))
    if missing_parts(benchmark, folder):
        raise absence(benchmark, folder, downloadable=False)


def _install(download: Download, folder: Path, progress: DownloadProgress) -> None:
    targets = download.members or {download.file_name: download.file_name}
    wanted = {member: folder / target for member, target in targets.items() if not _is_filled(folder / target)}
    if not wanted:
        return
    _check_free(folder, wanted.values())
    by_hand = folder / download.file_name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob(f"{_SCRATCH}*"):  # left by a download that was killed
            shutil.rmtree(stale)
        with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=folder) as name:
            scratch = Path(name)
            file = by_hand if by_hand.is_file() else _fetch(download, scratch / download.file_name, by_hand, progress)
            _verify(download, file, by_hand)
            if download.members:
                progress(f"Unpacking {download.file_name}", 0, None)
                scratch = _unpack(file, scratch / "unpacked")
            _check_free(folder, wanted.values())  # again, since a download may take hours
            for source, target in [(_member(scratch, member), target) for member, target in wanted.items()]:
                target.parent.mkdir(parents=True, exist_ok=True)
                source.replace(target)
    except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{download.file_name} could not be put into {folder}: {cause_of(error)}. "
            "Set PRETUNE_DATA to a folder that is writable and has room, or unpack the file there by hand."
        ) from error


def _check_free(folder: Path, targets: Iterable[Path]) -> None:
    """Only an empty folder gives way. A link that leads nowhere may be to a disk that is not mounted."""
    taken = [path for path in targets if path.is_symlink() or not path.is_dir() or _is_filled(path)]
    check_replaceable("the download", folder, taken, nothing_is_own, "set PRETUNE_DATA to another folder")


def _is_filled(path: Path) -> bool:
    return path.is_file() or (path.is_dir() and any(path.iterdir()))


def _fetch(download: Download, file: Path, by_hand: Path, progress: DownloadProgress) -> Path:
    # Some hosts turn away Python's own user agent.
    request = urllib.request.Request(download.url, headers={"User-Agent": "pretune"})
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response, file.open("wb") as output:
            size = response.length
            while piece := response.read(_PIECE):
                output.write(piece)
                progress(f"Downloading {download.file_name}", output.tell(), size)
            if response.length:  # reading in pieces, http.client takes a dropped connection for the end
                raise ConnectionError(f"the connection closed {response.length:,} bytes before the end")
    except (OSError, http.client.HTTPException) as error:
        raise InputError(
            f"{download.url} could not be downloaded: {cause_of(getattr(error, 'reason', error))}. "
            f"Check your connection, or save that file as {by_hand} and run this again."
        ) from error
    return file


def _verify(download: Download, file: Path, by_hand: Path) -> None:
    with file.open("rb") as content:
        actual = hashlib.file_digest(content, "sha256").hexdigest()
    source, remedy = (by_hand, "Delete it and run") if file == by_hand else (download.url, "Run")
    if download.sha256 is None:  # only split files lack one
        try:
            read_split_file(file)
        except InputError as error:
            raise InputError(f"{source} is not a split file. Save a sound copy as {by_hand}.") from error
    elif download.sha256 != actual:
        raise InputError(
            f"{source} has the SHA-256 {actual}, not {download.sha256}: it is cut short or has changed. "
            f"{remedy} this again, or save a sound copy as {by_hand}."
        )


def _member(folder: Path, member: str) -> Path:
    """Follow a path among unpacked files, unpacking any archive on the way."""
    for part in Path(member).parts:
        if folder.is_file():
            folder = _unpack(folder, folder.with_name(f"{folder.name}.unpacked"))
        folder /= part
    if not folder.exists():
        raise FileNotFoundError(f"it holds no {member}")
    return folder


def _unpack(archive: Path, folder: Path) -> Path:
    """Neither way writes outside the folder: zip members that would are skipped, and tar members are refused."""
    if archive.suffix == ".zip":
        shutil.unpack_archive(archive, folder)
    elif not hasattr(tarfile, "data_filter"):
        raise InputError(f"This Python cannot unpack {archive.name} safely. Use 3.11.4 or later, or unpack it by hand.")
    else:
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
    return folder
