"""What one training does otherwise than a search: it is saved only if it completes, and nothing is tried again."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from pretune.errors import InputError
from pretune.model.saved import Prompt
from pretune.ownership import Receipt
from pretune.results import PROMPT_FILE, DivergedError, FullResult
from pretune.search.queue import SearchQueue
from pretune.store.folder import RECORD_FILE, SearchFolder, check_outside_runs, parse_run, run_json
from pretune.store.run import Run
from pretune.training.execution import Assignment
from pretune.training.failure import RunFailure


@dataclass(frozen=True)
class TrainingFolder(SearchFolder):
    """It holds one record and one prompt, and no manifest."""

    @classmethod
    def checked(cls, path: Path) -> Self:
        folder = cls(path)
        if folder.manifest():
            raise InputError(f"{path} holds a search, whose best prompt it stands for. Use another --out.")
        check_outside_runs(path)
        folder._receipt.check_files([PROMPT_FILE, RECORD_FILE])
        return folder

    def save(self, run: Run, results: Mapping[str, FullResult] = {}) -> None:
        if run.error:
            raise DivergedError(run.error)
        for result in results.values():
            assert result.prompt
            self._receipt.replace_files({PROMPT_FILE: result.prompt, RECORD_FILE: run_json(run)})

    @cached_property
    def _receipt(self) -> Receipt:
        return Receipt("train", self.path, recognise=_described_by_the_record)


class TrainingQueue(SearchQueue):
    """It raises whatever breaks its run off."""

    def lose(self, assignment: Assignment, failure: RunFailure) -> None:
        assert failure.cause
        raise failure.cause


def _described_by_the_record(folder: Path) -> list[Path]:
    """Recognise a run that has no receipt. Its prompt has its record's parameters."""
    prompt, record_file = folder / PROMPT_FILE, folder / RECORD_FILE
    try:
        run = parse_run(record_file.read_bytes(), RECORD_FILE)
    except (InputError, OSError):
        return []
    if run.role != "train" or not run.result:
        return []
    with suppress(InputError):
        if Prompt.load(prompt).params == run.params | run.result.chosen:
            return [prompt, record_file]
    return [record_file]
