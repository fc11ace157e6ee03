"""A copy of the search folder that outlives its machine, in a shared folder or in S3, and the two as one place."""

import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Self

from pretune.config.settings import S3, Settings
from pretune.data.listing import Listing
from pretune.errors import InputError, cause_of
from pretune.ownership import refuse
from pretune.paths import write_atomically
from pretune.store.folder import (
    KEPT_FILES,
    MANIFEST_FILE,
    RECORD_FILE,
    SearchFolder,
    is_listing,
    parse_listing,
    parse_manifest,
    parse_run,
)
from pretune.store.manifest import Manifest
from pretune.store.places import with_absolute_paths
from pretune.store.run import Run

_DRIVER_FILE = "driver"
_THREADS = 16


class Storage:
    """Keeps a copy of a folder's manifest, listings and ended runs in another place, under the folder's name."""

    def __init__(self, place: str, folder: SearchFolder) -> None:
        from pyarrow import fs

        self.root, self._folder, self._driver = place, folder, uuid.uuid4().hex.encode()
        self.place = f"{place.rstrip('/')}/{folder.round_path.relative_to(folder.path.parent).as_posix()}"
        self._in_s3 = place.startswith(S3)
        # Arrow lists files with forward slashes, on Windows too.
        self._root = self.place.removeprefix(S3) if self._in_s3 else Path(self.place).as_posix()
        with self._reaching(InputError):
            self._files: Any = _bucket(self._root.partition("/")[0]) if self._in_s3 else fs.LocalFileSystem()

    def manifest(self) -> Manifest | None:
        with self._reaching(InputError):
            content = self._read(MANIFEST_FILE)
        if content is None:
            return None
        return with_absolute_paths(parse_manifest(content, f"{self.place}/{MANIFEST_FILE}"), self._folder.path)

    def listing(self, dataset: str) -> Listing | None:
        name = self._name(self._folder.listing_path(dataset))
        with self._reaching(InputError):
            content = self._read(name)
        return None if content is None else parse_listing(content, f"{self.place}/{name}")

    def holds(self, file: Path) -> bool:
        """Tell whether it has this very file of the folder."""
        with self._reaching(InputError):
            return self._read(self._name(file)) == file.read_bytes()

    def check_replaceable(self, datasets: Iterable[str]) -> None:
        """Refuse a place with other files under a search's names. No run is ever stored before the manifest."""
        with self._reaching(InputError):
            foreign = [] if self.manifest() else self._names()
            driver = self._read(_DRIVER_FILE)
            if driver is not None and not re.fullmatch(rb"[0-9a-f]{32}", driver):
                foreign.append(_DRIVER_FILE)
            for dataset in datasets:
                name = self._name(self._folder.listing_path(dataset))
                content = self._read(name)
                if content is not None and not is_listing(content):
                    foreign.append(name)
        refuse("pretune search", self.place, foreign, "give --out a folder of another name")

    def take_over(self) -> int:
        """Become the only driver, and give each side the runs that it lacks. Return how many the folder got.

        A lost head cannot give a lock back. So the newest driver gets in, and any other stops at its next result.
        """
        theirs, ours = self.manifest(), self._folder.manifest()
        if theirs and ours and theirs.search_id != ours.search_id:
            raise InputError(
                f"{self.place} and {self._folder.path} hold different searches. Give --out a folder of another name, "
                "or move one of them away."
            )
        with self._reaching(InputError), ThreadPoolExecutor(_THREADS) as pool:
            self._write(_DRIVER_FILE, self._driver)
            if theirs and (not ours or ours.is_behind(theirs)):
                self._fetch([MANIFEST_FILE])
            listings = map(self._folder.listing_path, theirs.datasets if theirs else [])
            self._fetch([self._name(file) for file in listings if not file.exists() and self._read(self._name(file))])
            names = self._names()
            runs = [name for name in names if name.endswith(f"/{RECORD_FILE}")]
            stored = {self._run(each): each for each in pool.map(self._record, runs)}
            own = {self._run(each): each for each in self._folder.runs() if each.state != "running"}
            lacking = [run for run, each in stored.items() if run not in own or own[run].ended < each.ended]
            list(pool.map(self._fetch, ([name for name in names if name.startswith(f"{run}/")] for run in lacking)))
        if ours and not theirs:  # first, so that no run is ever stored without it
            self.send_manifest()
        for run, each in own.items():
            if run not in stored or stored[run].ended < each.ended:
                self.send(each)
        return len(lacking)

    def send_manifest(self) -> None:
        manifest = self._folder.manifest()
        assert manifest
        listings = filter(Path.exists, map(self._folder.listing_path, manifest.datasets))
        self._send([*listings, self._folder.round_path / MANIFEST_FILE])

    def send(self, run: Run) -> None:
        files = self._folder.folder_of(run).rglob("*")
        self._send(sorted((file for file in files if file.name in KEPT_FILES), key=lambda f: f.name == RECORD_FILE))

    def _send(self, files: list[Path]) -> None:
        with self._reaching(OSError):
            if self._read(_DRIVER_FILE) != self._driver:
                raise InputError(
                    f"Another pretune has taken over {self.place}, so this one stops. Let that one finish."
                )
            for file in files:
                self._write(self._name(file), file.read_bytes())

    def _fetch(self, names: list[str]) -> None:
        for name in sorted(names, key=lambda name: name.endswith(RECORD_FILE)):
            write_atomically(self._folder.round_path / name, self._read(name) or b"")

    def _run(self, run: Run) -> str:
        return self._name(self._folder.folder_of(run))

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder.round_path).as_posix()

    def _record(self, name: str) -> Run:
        return parse_run(self._read(name) or b"", f"{self.place}/{name}")

    def _names(self) -> list[str]:
        """Return the runs' files. A key in S3 can be any text, so it is matched before it becomes a path."""
        from pyarrow import fs

        found = self._files.get_file_info(fs.FileSelector(self._root, allow_not_found=True, recursive=True))
        paths = (PurePosixPath(each.path).relative_to(self._root) for each in found)
        return [
            str(path)
            for path in paths
            if path.name in KEPT_FILES and re.fullmatch(r"[a-z]+/\d+(/[\w-]+)?", str(path.parent))
        ]

    def _read(self, name: str) -> bytes | None:
        try:
            with self._files.open_input_file(f"{self._root}/{name}") as file:
                return bytes(file.read())
        except FileNotFoundError:
            return None

    def _write(self, name: str, content: bytes) -> None:
        if self._in_s3:  # where an object appears whole or not at all
            with self._files.open_output_stream(f"{self._root}/{name}", compression=None) as file:
                file.write(content)
        else:
            write_atomically(Path(self._root, name), content)

    @contextmanager
    def _reaching(self, kind: type[Exception]) -> Iterator[None]:
        """Before the search runs a failure is bad input, and afterwards a fault."""
        try:
            yield
        except OSError as error:
            remedy = "the bucket and the AWS_ variables" if self._in_s3 else "that it is writable and has room"
            text = f"The storage {self.place} cannot be used: {cause_of(error)}. Check {remedy}, and run this again."
            raise kind(text) from error


@dataclass(frozen=True)
class Place:
    """One round's place in the search's folder, and in any storage."""

    folder: SearchFolder
    storage: Storage | None

    @classmethod
    def latest(cls, settings: Settings, path: Path, *, in_storage: bool = True) -> Self:
        folder, where = SearchFolder.latest(path), settings.storage if in_storage else None
        found = cls(folder, Storage(where, folder) if where and Path(where) != path.parent else None)
        while found._has_rounds and (later := found.next_round()).manifest():
            found = later
        return found

    def manifest(self) -> Manifest | None:
        """Return the folder's own, unless it has none, or the search has since been edited on another machine."""
        ours, theirs = self.folder.manifest(), self.storage.manifest() if self.storage else None
        return theirs if theirs and (not ours or ours.is_behind(theirs)) else ours

    def listings(self) -> dict[str, Listing]:
        """Return those of every data set that the search has had."""
        manifest = self.manifest()
        names = dict.fromkeys([*manifest.datasets, *manifest.fingerprints]) if manifest else {}
        return {name: listing for name in names if (listing := self._listing(name))}

    def save(self, manifest: Manifest, listings: Mapping[str, Listing]) -> None:
        self.folder.save_manifest(manifest, listings)
        if self.storage:
            self.storage.send_manifest()

    @property
    def _has_rounds(self) -> bool:
        manifest = self.manifest()
        return manifest is not None and manifest.definition().settings.validation.makes_classifier

    def next_round(self) -> Self:
        folder = self.folder.next_round()
        return type(self)(folder, self.storage and Storage(self.storage.root, folder))

    def _listing(self, dataset: str) -> Listing | None:
        return self.folder.listing(dataset) or (self.storage.listing(dataset) if self.storage else None)


def _bucket(name: str) -> Any:
    from pyarrow import fs

    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    files = fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(name)),
        allow_delayed_open=True,  # a small file is then one request, and leaves no unfinished upload
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=5),
    )
    if files.get_file_info(name).type == fs.FileType.NotFound:
        raise FileNotFoundError(f"there is no bucket {name}")
    return files
