"""What `load_search` returns."""

from pathlib import Path
from typing import TYPE_CHECKING

from pretune.decision.plan import owed, runs_left
from pretune.decision.search import Search
from pretune.decision.verdict import Verdict
from pretune.paths import user_path
from pretune.search.views import RunResult

if TYPE_CHECKING:
    import optuna
    import pandas


class LoadedSearch:
    """A search as its folder stood when it was loaded."""

    def __init__(self, folder: str | Path) -> None:
        self._search = Search.open(user_path(folder))

    def __repr__(self) -> str:
        ended = sum(run.state != "running" for run in self._search.runs)
        return (
            f"<search {self._search.folder.path}: {ended} of {ended + runs_left(self._search).total()} runs have ended>"
        )

    @property
    def finished(self) -> bool:
        """Whether it has no run left to do."""
        return not owed(self._search)

    @property
    def winner(self) -> RunResult | None:
        """The run with the best prompt. It has no `run_id`, since MLflow is not asked."""
        winner = self._search.winner
        return RunResult.of(winner, self._search.folder, lambda *_: None) if winner else None

    @property
    def verdict(self) -> Verdict | None:
        """The best configuration against its rivals, as in the JSON of `search`."""
        return self._search.verdict

    def to_dataframe(self) -> "pandas.DataFrame":
        """Return a row for each run, with its parameters, scores, seeds, durations and cost."""
        from pretune.report.frames import runs_frame

        return runs_frame(self._search)

    def curves(self) -> "pandas.DataFrame":
        """Return a row for each epoch of each run."""
        from pretune.report.frames import curves_frame

        return curves_frame(self._search)

    def to_optuna(self) -> "optuna.Study":
        """Return the trials as a study in memory, under their own numbers."""
        from pretune.report.study import study_of

        return study_of(self._search)
