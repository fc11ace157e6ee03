"""The search folder holds everything about a search. It names your files by relative paths, so it can be moved.

| Path | What it holds |
| --- | --- |
| `search.json` | The definition, with copies of its plugins and descriptions, and fingerprints of all that it met. |
| `data/NAME.json` | A data set's classes, its test and any cross-validated images, and their groups. |
| `trials/0000/` | The files of one trial, which the next table lists. |
| `baselines/`, `candidates/`, `confirmations/`, `refits/`, `probes/`, `ensembles/` | Other runs, kept like trials. |
| `rounds/0002/` | All of the above, for each later round of a classifier. |
| `mlflow.db`, `mlflow-artifacts/` | MLflow's store, which can be rebuilt from the records. |
| `report/`, `export/`, `cells/` | What `pretune report` and `pretune export` wrote. |
| `ray.log` | Ray's log, with the tracebacks of failed runs. |

| A run's file | What it holds |
| --- | --- |
| `record.json` | Its parameters, seeds, state, curve and `seconds`, its `results` by data set, and its `basis`. |
| `prompt.safetensors` | Its prompt. |
| `predictions.npy` | The class that it gave each test image, among the classes of that image's half. |
| `predictions-all.npy` | With `objective: all`, the class that it gave each test image among all the classes. |
| `held-out.npz` | After cross-validation, each image's `predicted` class, `confidence`, and probability `of_label`. |
| `checkpoint-EPOCH.pt` | Its latest state, while it is running. |

With several data sets, a run has a folder for each. Records are written atomically. `pretune train` writes one record
and one prompt straight into its folder. The JSON files have `format_version` 3. Those of earlier formats are migrated
as they are read, and reading rewrites nothing.

A run's `basis` has the fingerprints of its data, its weights and its plugins, and its precisions. It counts only while
`search.json` has the same. Otherwise it is superseded, and stays in the folder.

`train`, `report` and `export` each list what they wrote in a hidden file, such as `.pretune-report.json`. It has the
path and the SHA-256 of each file, and only those files are replaced the next time.
"""

import io
import json
import re
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import filelock
import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from pretune import migrate
from pretune.config.definition import Definition
from pretune.data.listing import Listing
from pretune.errors import InputError, bullets, cause_of
from pretune.migrate import FORMAT_VERSION, Document
from pretune.paths import partials_in, set_aside, write_atomically
from pretune.results import PROMPT_FILE, FullResult, Predictions
from pretune.store.following import changed_content, changed_settings, continuation
from pretune.store.manifest import Manifest
from pretune.store.places import note_place, with_absolute_paths, with_relative_paths
from pretune.store.run import SEARCH_ROLES, Run

MANIFEST_FILE = "search.json"
RECORD_FILE = "record.json"
LOG_FILE = "ray.log"
_PREDICTIONS_FILE = "predictions.npy"
_AMONG_ALL_FILE = "predictions-all.npy"
_HELD_OUT_FILE = "held-out.npz"
PREDICTIONS_FILES = (_PREDICTIONS_FILE, _AMONG_ALL_FILE)
KEPT_FILES = (RECORD_FILE, PROMPT_FILE, *PREDICTIONS_FILES, _HELD_OUT_FILE)
"""Those of a run that has ended."""
_ROUNDS = "rounds"
_CHECKPOINT = "checkpoint-{}.pt"
_RUN_FOLDERS = [f"{role}s" for role in SEARCH_ROLES]
_RUN_NUMBER = re.compile(r"[0-9]{4,}")
_RECORD, _MANIFEST, _LISTING = TypeAdapter(Run), TypeAdapter(Manifest), TypeAdapter(Listing)

_Stored = TypeVar("_Stored", Run, Manifest, Listing)


@dataclass(frozen=True)
class SearchFolder:
    """Reads and writes a search's files, and keeps any other search or driver out of them."""

    path: Path
    round: int = 1
    """Whose manifest and runs it stands for. No round ever changes another's files."""

    @classmethod
    def latest(cls, path: Path) -> Self:
        manifests = path.glob(f"{_ROUNDS}/*/{MANIFEST_FILE}")
        return cls(path, max((int(file.parent.name) for file in manifests if file.parent.name.isdecimal()), default=1))

    def next_round(self) -> Self:
        return replace(self, round=self.round + 1)

    @property
    def round_path(self) -> Path:
        return self.path if self.round == 1 else self.path / _ROUNDS / f"{self.round:04}"

    def manifest(self) -> Manifest | None:
        file = self.round_path / MANIFEST_FILE
        if not file.exists():
            return None
        return with_absolute_paths(parse_manifest(_content(file), str(file), self._preset_runs), self.path)

    def runs(self, manifest: Manifest | None = None, damaged: Callable[[Path], None] = lambda _: None) -> list[Run]:
        """Return them by role and number, as a manifest has them. By default that is the folder's own.

        One whose record is damaged is left out, and `damaged` hears of its folder.
        """
        manifest, runs = manifest or self.manifest(), []
        for file in filter(Path.exists, (folder / RECORD_FILE for folder in sorted(self.run_folders()))):
            try:
                runs.append(parse_run(_content(file), str(file), manifest))
            except DamageError:
                damaged(file.parent)
        runs.sort(key=lambda run: run.key)
        return [*map(manifest.completed, runs)] if manifest else runs

    def role_folders(self) -> list[Path]:
        return [self.round_path / kind for kind in _RUN_FOLDERS]

    def run_folders(self) -> list[Path]:
        found = (path for folder in self.role_folders() for path in folder.glob("*"))
        return [path for path in found if _RUN_NUMBER.fullmatch(path.name)]

    def listing(self, dataset: str) -> Listing | None:
        file = self.listing_path(dataset)
        return parse_listing(_content(file), str(file)) if file.exists() else None

    def prompt_path(self, run: Run, dataset: str | None = None) -> Path | None:
        """A run on several data sets has a prompt for each, and none of its own."""
        if not run.result or run.role == "probe" or (run.datasets and dataset is None):
            return None
        return self.folder_of(run, dataset) / PROMPT_FILE

    def predictions(self, run: Run, dataset: str) -> Predictions | None:
        """Return a run's on the listing's test images, if it was tested."""
        predicted, among_all = (_classes(self.folder_of(run, dataset) / name) for name in PREDICTIONS_FILES)
        return None if predicted is None else Predictions(predicted, among_all)

    def held_out(self, run: Run, dataset: str) -> Predictions:
        """Return a cross-validated run's on the listing's pool, and then on its test images."""
        file = self.folder_of(run, dataset) / _HELD_OUT_FILE
        try:
            with np.load(file) as arrays:
                return Predictions(arrays["predicted"].astype(np.int64), None, arrays["confidence"], arrays["of_label"])
        except (OSError, ValueError, EOFError, TypeError, KeyError, zipfile.BadZipFile) as error:
            raise _damaged(str(file), error) from error

    def full_result(self, run: Run, dataset: str) -> FullResult:
        """Return a trained run's result with its files, as training left it."""
        result, folder = run.results[dataset], self.folder_of(run, dataset)
        held_out = self.held_out(run, dataset) if result.fitted_images else None
        prompt, tested = _content(folder / PROMPT_FILE), self.predictions(run, dataset)
        return FullResult(**vars(result), prompt=prompt, tested=tested, held_out=held_out)

    def save(self, run: Run, results: Mapping[str, FullResult] = {}) -> None:
        """Write the record last, so that a finished one has all its files."""
        for dataset, result in results.items():
            for name, content in _files_of(result):
                write_atomically(self.folder_of(run, dataset) / name, content)
        write_atomically(self.folder_of(run) / RECORD_FILE, run_json(run))
        if run.state != "running":
            self._drop_checkpoints(run)

    def checkpoints(self, run: Run) -> dict[int, Path]:
        """Return a run's, by epoch. There are two only after a kill at the wrong moment."""
        files = self.folder_of(run).glob(_CHECKPOINT.format("[0-9]*"))
        return {int(epoch): file for file in files if (epoch := file.stem.partition("-")[2]).isdecimal()}

    def rewound(self, run: Run) -> Run:
        """Cut a running record's curve at its checkpoint. A restart repeats the later epochs, perhaps otherwise."""
        if run.state != "running":
            return run
        epoch = max((epoch for epoch in self.checkpoints(run) if epoch <= run.epochs), default=-1)
        return replace(run, curve=[point for point in run.curve if point.epoch <= epoch])

    def save_checkpoint(self, run: Run, checkpoint: bytes) -> None:
        """Write the record first, so that its curve always reaches its checkpoint."""
        self.save(run)
        write_atomically(self.folder_of(run) / _CHECKPOINT.format(run.epochs), checkpoint)
        self._drop_checkpoints(run, but=run.epochs)

    def tidy(self, note: Callable[[str], None]) -> None:
        """Remove what a killed driver left half done, and set damaged runs aside. Only whoever holds the lock may."""

        def redo(run: Path) -> None:
            note(f"The record in {run} is damaged, so that run is done again. Its files are in {set_aside(run).name}.")

        of_runs = (folder for run in self.run_folders() for folder in run.glob("**/"))
        partials = [path for path, name in partials_in(self.round_path) if name == MANIFEST_FILE]
        partials += [path for path, name in partials_in(self.round_path / "data") if name.endswith(".json")]
        partials += [path for folder in of_runs for path, name in partials_in(folder) if is_run_file(name)]
        for path in partials:
            path.unlink()
        for scratch in self.path.glob(".mlflow.????????.partial/"):  # in which MLflow's database was being made
            shutil.rmtree(scratch)
        for record in self.runs(damaged=redo):
            if record.state != "running":
                self._drop_checkpoints(record)

    def check_unused(self) -> None:
        if (self.path / ".lock").exists():
            with self.locked():
                pass

    def check_settings(self, definition: Definition, manifest: Manifest | None) -> None:
        """Refuse to go on with other settings, before anything slow is loaded."""
        self._refuse(sorted(changed_settings(definition, manifest)) if manifest else [])

    def save_manifest(self, manifest: Manifest, listings: Mapping[str, Listing]) -> None:
        for dataset, listing in listings.items():
            # Not through pydantic, which refuses the file names that are not UTF-8.
            write_atomically(self.listing_path(dataset), json.dumps(asdict(listing)).encode())
        portable = with_relative_paths(manifest, self.path)
        write_atomically(self.round_path / MANIFEST_FILE, _MANIFEST.dump_json(portable, indent=1))
        note_place(manifest, self.path)

    def continued(
        self, definition: Definition, new: Manifest, stored: Manifest | None, of_images: Sequence[str] = ()
    ) -> Manifest:
        """Return the manifest to go on with. Refuse a folder that holds another search."""
        if stored is None:
            if self.runs() and not self.manifest():
                raise InputError(f"{self.path} has trials but no {MANIFEST_FILE}. Restore it, or use another --out.")
            return new
        self.check_settings(definition, stored)
        self._refuse([*changed_content(new, stored, of_images)])
        return continuation(stored, new)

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

    def folder_of(self, run: Run, dataset: str | None = None) -> Path:
        folder = self.path if run.role == "train" else self.round_path / f"{run.role}s" / f"{run.number:04}"
        return folder / dataset if dataset and run.datasets else folder

    def listing_path(self, dataset: str) -> Path:
        return self.round_path / "data" / f"{dataset}.json"

    def _preset_runs(self) -> Iterator[dict[str, Any]]:
        """Yield the records of the baselines and the confirmations as they are stored, less any that are damaged."""
        for role in ("baselines", "confirmations"):
            for file in sorted(self.round_path.glob(f"{role}/*/{RECORD_FILE}")):
                with suppress(OSError, ValueError):
                    yield json.loads(file.read_bytes())

    def _drop_checkpoints(self, run: Run, but: int | None = None) -> None:
        for epoch, file in self.checkpoints(run).items():
            if epoch != but:
                file.unlink()

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            raise InputError(
                f"{self.path} holds a different search, whose results would not compare with this one's. "
                f"Use another --out, or undo these changes:{bullets(differences)}"
            )


def check_outside_runs(out: Path) -> None:
    """Keep another command out of a search's runs, also of those that it has yet to start."""
    for path in (out, *out.parents):
        is_a_run = _RUN_NUMBER.fullmatch(path.name) and path.parent.name in _RUN_FOLDERS
        if is_a_run and (path.parent.parent / MANIFEST_FILE).exists():
            raise InputError(
                f"{path} belongs to a search, which keeps a run's {RECORD_FILE} and {PROMPT_FILE} there. "
                "Use another --out."
            )


def is_run_file(name: str) -> bool:
    return name in KEPT_FILES or bool(re.fullmatch(_CHECKPOINT.format("[0-9]+"), name))


def is_listing(content: bytes) -> bool:
    try:
        parse_listing(content, "")
    except InputError:
        return False
    return True


def run_json(run: Run) -> bytes:
    return _RECORD.dump_json(run, indent=1)


def parse_manifest(content: bytes, where: str, presets: Callable[[], Iterable[Document]] = list) -> Manifest:
    return _parse(content, where, _MANIFEST, partial(migrate.manifest, presets=presets))


def parse_listing(content: bytes, where: str) -> Listing:
    return _parse(content, where, _LISTING, migrate.listing)


def parse_run(content: bytes, where: str, manifest: Manifest | None = None) -> Run:
    """Without its search's manifest, a run may not know what its only data set is called."""
    datasets = manifest.datasets if manifest else ["data"]
    return _parse(content, where, _RECORD, partial(migrate.run, datasets=datasets))


def _content(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise _damaged(str(file), error) from error


def _parse(
    content: bytes, file: str, adapter: TypeAdapter[_Stored], migrated: Callable[[Document], Document]
) -> _Stored:
    try:
        document = json.loads(content)
        if document["format_version"] <= FORMAT_VERSION:
            return adapter.validate_python(migrated(document))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _damaged(file, error) from error
    raise InputError(f"{file} has format {document['format_version']}, from a newer pretune. Upgrade to read it.")


def _classes(file: Path) -> NDArray[np.int64] | None:
    try:
        return np.load(file).astype(np.int64) if file.exists() else None
    except (OSError, ValueError, EOFError) as error:
        raise _damaged(str(file), error) from error


def _files_of(result: FullResult) -> Iterator[tuple[str, bytes]]:
    if result.prompt:
        yield PROMPT_FILE, result.prompt
    tested = (result.tested.predicted, result.tested.among_all) if result.tested else ()
    for name, classes in zip(PREDICTIONS_FILES, tested, strict=False):
        if classes is not None:
            np.save(file := io.BytesIO(), classes.astype(np.min_scalar_type(classes.max())))
            yield name, file.getvalue()
    if held_out := result.held_out:
        arrays: dict[str, Any] = {"confidence": held_out.confidence, "of_label": held_out.of_label}
        np.savez(file := io.BytesIO(), predicted=held_out.predicted.astype(np.int32), **arrays)
        yield _HELD_OUT_FILE, file.getvalue()


class DamageError(InputError):
    """One of a search's files cannot be read."""


def _damaged(file: str, error: Exception) -> InputError:
    remedy = "use another --out" if file.endswith(MANIFEST_FILE) else "move it away and run the search again"
    if file.endswith((RECORD_FILE, *PREDICTIONS_FILES, _HELD_OUT_FILE)):
        remedy = "delete its run's folder to run it again"
    return DamageError(f"{file} is damaged ({cause_of(error)}). Restore it, or {remedy}.")
