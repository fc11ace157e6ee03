"""The search folder, which is the truth about a search. No record in it holds a path, so it can be moved."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import filelock
from pydantic import TypeAdapter

from pretune.atomic import write_atomically
from pretune.errors import InputError, bullets, cause_of
from pretune.search.records import FORMAT_VERSION, Manifest, Record
from pretune.search.settings import DEFAULTS
from pretune.training.history import PROMPT_FILE

MANIFEST_FILE = "search.json"
_RECORD_FILE = "record.json"
_RECORD, _MANIFEST = TypeAdapter(Record), TypeAdapter(Manifest)

_Stored = TypeVar("_Stored", Record, Manifest)


@dataclass(frozen=True)
class SearchFolder:
    path: Path

    def manifest(self) -> Manifest | None:
        file = self.path / MANIFEST_FILE
        return _read(file, _MANIFEST) if file.exists() else None

    def records(self) -> list[Record]:
        files = [file for kind in ("baselines", "trials") for file in self.path.glob(f"{kind}/*/{_RECORD_FILE}")]
        return sorted((_read(file, _RECORD) for file in files), key=lambda record: (record.role, record.number))

    def prompt_path(self, record: Record) -> Path | None:
        return self._folder_of(record) / PROMPT_FILE if record.outcome else None

    def save(self, record: Record, prompt: bytes | None = None) -> None:
        """Write the prompt first, so that a finished record always has one."""
        if prompt:
            write_atomically(self._folder_of(record) / PROMPT_FILE, prompt)
        write_atomically(self._folder_of(record) / _RECORD_FILE, _RECORD.dump_json(record, indent=1))

    def check_settings(self, identity: dict[str, Any]) -> None:
        """Refuse to go on with other settings. Data and backbone may have moved, and are judged by content."""
        manifest = self.manifest()
        if manifest is None:
            return
        # A setting that is newer than the folder stood at its default.
        stored = {key: DEFAULTS[key] for key in identity if key in DEFAULTS} | manifest.identity
        self._refuse(
            [
                f"{key}: was {json.dumps(stored.get(key))}, is now {json.dumps(identity.get(key))}"
                for key in {**stored, **identity}
                if key not in ("data", "backbone") and stored.get(key) != identity.get(key)
            ]
        )

    def save_manifest(self, manifest: Manifest) -> None:
        write_atomically(self.path / MANIFEST_FILE, _MANIFEST.dump_json(manifest, indent=1))

    def continued(self, new: Manifest) -> Manifest | None:
        """Return the manifest of the search that this folder holds, if any. Refuse one that is not the same search."""
        stored = self.manifest()
        if stored is None:
            if self.records():
                raise InputError(f"{self.path} has trials but no {MANIFEST_FILE}. Restore it, or use another --out.")
            return None
        self.check_settings(new.identity)
        same = {
            "data": stored.data_fingerprint == new.data_fingerprint,
            "backbone": stored.backbone_fingerprint == new.backbone_fingerprint,
        }
        self._refuse(
            [
                f"{key}: the content of {new.identity[key]} is not what it was in {stored.identity[key]}"
                for key in same
                if not same[key]
            ]
        )
        return stored

    @contextmanager
    def locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
            except filelock.Timeout:
                raise InputError(f"Another pretune is using {self.path}. Wait for it, or use another --out.") from None
            except OSError as error:
                raise InputError(
                    f"Cannot write to the folder {self.path}: {error.strerror}. Use another --out."
                ) from None
            yield

    def _folder_of(self, record: Record) -> Path:
        return self.path if record.role == "train" else self.path / f"{record.role}s" / f"{record.number:04}"

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            raise InputError(
                f"{self.path} holds a different search, whose results would not compare with this one's. "
                f"Use another --out, or undo these changes:{bullets(differences)}"
            )


def _read(file: Path, adapter: TypeAdapter[_Stored]) -> _Stored:
    try:
        document = json.loads(file.read_bytes())
        if document["format_version"] <= FORMAT_VERSION:
            return adapter.validate_python(document)
    except (OSError, ValueError, KeyError, TypeError) as error:
        remedy = "delete its folder to run it again" if file.name == _RECORD_FILE else "use another --out"
        raise InputError(f"{file} is damaged ({cause_of(error)}). Restore it, or {remedy}.") from error
    raise InputError(f"{file} has format {document['format_version']}, from a newer pretune. Upgrade to read it.")
