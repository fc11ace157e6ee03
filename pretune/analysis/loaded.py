"""What `load_search` returns."""

from pathlib import Path
from typing import TYPE_CHECKING

from pretune.paths import user_path
from pretune.runs.decision.verdict import Verdict
from pretune.runs.stored import StoredSearch
from pretune.search.outlook import Outlook
from pretune.search.results import RunResult

if TYPE_CHECKING:
    import optuna
    import pandas


class LoadedSearch:
    """A search as its folder stood when it was loaded."""

    def __init__(self, folder: str | Path) -> None:
        self._search = StoredSearch.open(user_path(folder))

    def __repr__(self) -> str:
        outlook = Outlook(self._search)
        return f"<search {self._search.folder.path}: {outlook.ended} of {outlook.total} runs have ended>"

    @property
    def finished(self) -> bool:
        return not Outlook(self._search).left

    @property
    def winner(self) -> RunResult | None:
        """The run with the best prompt. It has no `run_id`, since MLflow is not asked."""
        winner = self._search.winner
        return RunResult.of(winner, self._search.folder, lambda *_: None) if winner else None

    @property
    def verdict(self) -> Verdict | None:
        return self._search.verdict

    def to_dataframe(self) -> "pandas.DataFrame":
        """Return a row for each run, with its parameters, scores, seeds, durations and cost."""
        from pretune.analysis.frames import runs_frame

        return runs_frame(self._search)

    def curves(self) -> "pandas.DataFrame":
        """Return a row for each epoch of each run."""
        from pretune.analysis.frames import curves_frame

        return curves_frame(self._search)

    def to_optuna(self) -> "optuna.Study":
        """Return the trials as a study in memory, under their own numbers."""
        from pretune.analysis.study import study_of

        return study_of(self._search)
