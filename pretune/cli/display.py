"""Progress on standard error: a live table on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from rich import box
from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.progress import BarColumn, DownloadColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pretune.config.space import Space
from pretune.decision.forecast import seconds_left
from pretune.decision.plan import owed
from pretune.decision.search import Search
from pretune.errors import some
from pretune.formatting import SCORE_HEADINGS, duration, percent
from pretune.observer import Observer
from pretune.report.runs import state_of
from pretune.report.sheets import printable
from pretune.search.views import latest_objective
from pretune.store.run import Run, label, settings_text

_SECONDS_BETWEEN_FORECASTS = 1
# The first seconds of any step go into warming up, and say little of its pace.
_SECONDS_TO_A_PACE = 5

_SECONDS_BETWEEN_LINES = 15
_STYLES = {"running": "cyan", "complete": "green", "pruned": "dim", "failed": "red"}


class Forecast:
    """Follows a search's runs. Workers wait while it thinks, so a mere epoch renews it only now and then."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._runs = {(run.role, run.number): run for run in search.runs}
        self._seconds_at_start = {key: run.seconds for key, run in self._runs.items()}
        self._origin: tuple[float, float] | None = None
        self.metric = search.val_metric
        self.seconds_left: float | None = None
        self._renew()

    def hear(self, run: Run) -> None:
        key = (run.role, run.number)
        starts_or_ends = key not in self._runs or run.state != "running"
        self._runs[key] = run
        # Zero-shot and a worker's start say nothing about the pace of training.
        has_trained = run.epochs and run.seconds > self._seconds_at_start.get(key, 0)
        if self._origin is None and has_trained:
            self._origin = (time.monotonic(), self._trained)
        if starts_or_ends or time.monotonic() - self._renewed > _SECONDS_BETWEEN_FORECASTS:
            self._renew()

    @property
    def _trained(self) -> float:
        return sum(run.seconds for run in self._runs.values())

    def _renew(self) -> None:
        search = self._search.with_runs([self._runs[key] for key in sorted(self._runs)])
        stages, ended = owed(search), sum(run.state != "running" for run in search.runs)
        self.total, self.best = ended + sum(stage.counts.total() for stage in stages), search.best
        self.seconds_left = self._on_the_clock(seconds_left(search, stages))
        self._renewed = time.monotonic()

    def _on_the_clock(self, training: float | None) -> float | None:
        """Convert training time, at the rate at which this start's workers have got through it."""
        if not (self._origin and training):
            return None
        since, trained_then = self._origin
        trained = self._trained - trained_then
        seconds = time.monotonic() - since
        return training * seconds / trained if trained > 0 and seconds >= _SECONDS_TO_A_PACE else None


def plain_console(file: TextIO) -> Console:
    """Return a console that reads no markup in users' text, and does not squeeze a log to 80 columns."""
    return Console(file=file, markup=False, highlight=False, emoji=False, width=None if file.isatty() else 200)


@contextmanager
def display(notes: Sequence[str], *, redraws: bool = True) -> Iterator[Observer]:
    """Progress that `redraws` would overwrite whatever else goes to the terminal meanwhile."""
    console = plain_console(sys.stderr)
    watcher = _LiveTable(console) if console.is_interactive and redraws else _Lines(console)
    for note in notes:
        watcher.note(note)
    try:
        yield watcher
    finally:
        watcher.close()


@contextmanager
def transfers() -> Iterator[Callable[[str, int, int | None], None]]:
    """Show a bar for each step of a download, or without a terminal a line."""
    console, steps = plain_console(sys.stderr), dict[str, TaskID]()
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, disable=not console.is_interactive) as bars:

        def report(doing: str, done: int, total: int | None) -> None:
            if doing not in steps:
                steps[doing] = bars.add_task(doing, total=total, visible=bool(done))
                if not (done and console.is_interactive):
                    console.print(f"{doing} ({decimal(total)})" if total else doing)
            bars.update(steps[doing], completed=done)

        yield report


class _Tally(Observer):
    """What both displays know: how far the work has come, and how long the rest will take."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self.runs: dict[tuple[str, int], Run] = {}
        self.searched: list[str] = []
        self.doing, self.done, self.total = "", 0.0, 0
        self.is_training = False
        self.search: Search | None = None
        self.forecast: Forecast | None = None
        self._origin: tuple[float, float] | None = None

    def note(self, text: str) -> None:
        self.console.print(f"Note: {text}", soft_wrap=True)

    def stage(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)

    def images(self, doing: str, done: int, total: int) -> None:
        if doing != self.doing:
            self.doing, self._origin = doing, None
        self.is_training = False
        self._advance(done, total)

    def begin(self, search: Search) -> None:
        self.search, self.forecast = search, Forecast(search)

    def plan(self, finished: list[Run], runs: int, searched: list[str]) -> None:
        runs = self.forecast.total if self.forecast else runs
        self.runs = {(run.role, run.number): run for run in finished}
        self.searched, self.done, self.total, self._origin = searched, len(finished), runs, None
        if finished:
            self.stage(f"{len(finished)} of {runs} runs are done")

    def update(self, run: Run) -> None:
        key = run.key
        self.runs.pop(key, None)  # the latest news goes last
        self.runs[key], self.is_training = run, True
        if self.forecast:
            self.forecast.hear(run)
        if run.epochs or run.state != "running":
            shares = (each.epochs / (each.length or 1) if each.state == "running" else 1 for each in self.runs.values())
            self._advance(sum(shares), self.forecast.total if self.forecast else self.total, timed=run.epochs > 0)

    def close(self) -> None:
        pass

    def time_left(self) -> str:
        if self._origin is None or not self._origin[1] < self.done < self.total:
            return ""
        since, done_then = self._origin
        seconds = time.monotonic() - since
        left = seconds * (self.total - self.done) / (self.done - done_then)
        return _about(left if seconds >= _SECONDS_TO_A_PACE else None)

    def runs_text(self) -> str:
        if not self.forecast:
            return f"Training{self.time_left()}"
        ended = sum(run.state != "running" for run in list(self.runs.values()))
        best = self.forecast.best
        leader = f", best {percent(latest_objective(best))} by {label(best)}" if best else ""
        return f"{ended}/{self.forecast.total} runs{_about(self.forecast.seconds_left)}{leader}"

    def validated(self, run: Run) -> tuple[str, float | None]:
        """Return the name of the score to show for a run, and its latest value. A lone training shows any H."""
        if self.forecast:
            return SCORE_HEADINGS[self.forecast.metric], latest_objective(run)
        score = next((point.val for point in reversed(run.curve) if point.val), None)
        if score and score.h is None:
            return "balanced", latest_objective(run)
        return "H", score.h if score else None

    def where(self, run: Run) -> str:
        """Name the seed, the shots and the data sets of a cell, or of any run on several data sets."""
        search = self.search
        if not search or not (search.settings.is_grid or search.manifest.datasets[1:]):
            return ""
        datasets = search.manifest.datasets_of(run)
        trained = [name for name in datasets if name not in run.taken]
        data = some(trained, 12) if trained else f"taken for {some(datasets, 12)}"
        return f"(seed {run.draw}, {run.shots} shots, {data})"

    def about(self, run: Run) -> str:
        searches = self.search.manifest.searches if self.search else []
        own = [name for each in searches if each.arm == run.arm for name in Space.of_document(each.parameters).searched]
        return " ".join(filter(None, [self.where(run), settings_text(run.params, own if run.row else self.searched)]))

    def images_text(self) -> str:
        return f"{self.doing}: {self.done:.0f}/{self.total}{self.time_left()}"

    def _advance(self, done: float, total: int, *, timed: bool = True) -> None:
        self.done, self.total = done, total
        if timed and self._origin is None:
            self._origin = (time.monotonic(), done)


class _Lines(_Tally):
    """Shows progress as occasional lines, for a log or a pipe."""

    _last_line = 0.0

    def images(self, doing: str, done: int, total: int) -> None:
        begins = doing != self.doing
        super().images(doing, done, total)
        self._print(self.images_text(), always=begins or done == total)

    def update(self, run: Run) -> None:
        super().update(run)
        if run.state != "running":
            metric, value = self.validated(run)
            news = run.error or f"val {metric} {percent(value)} at epoch {run.epochs}"
            self._print(
                f"[{self.runs_text()}] {label(run)} {state_of(run)}: {news}  {self.about(run)}".rstrip(), always=True
            )
        elif run.epochs:
            self._print(
                f"[{self.runs_text()}] {label(run)}: epoch {_epoch(run)}, loss {_loss(run)}  {self.where(run)}".rstrip()
            )

    def _print(self, line: str, *, always: bool = False) -> None:
        if always or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.stage(printable(line))


class _LiveTable(_Tally):
    """Shows progress on a terminal, as a bar and a table of the latest runs that are redrawn in place."""

    _live: Live | None = None

    def images(self, doing: str, done: int, total: int) -> None:
        super().images(doing, done, total)
        self._open()
        if done == total:
            self.close()
            self.stage(self.images_text())

    def update(self, run: Run) -> None:
        super().update(run)
        self._open()

    def close(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def _open(self) -> None:
        if self._live is None:
            self._live = Live(
                console=self.console,
                get_renderable=self._render,
                refresh_per_second=2,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()

    def _render(self) -> RenderableType:
        bar = Table.grid(padding=(0, 1))
        text = self.runs_text() if self.is_training else self.images_text()
        bar.add_row(ProgressBar(self.total, self.done, width=30), text)
        if not (self.is_training and self.runs):
            return bar
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True, expand=True)
        runs = list(self.runs.values())
        objective, _ = self.validated(runs[-1])
        for heading in ("Run", "State", "Epoch", "Loss", f"Val {objective}"):
            table.add_column(heading, justify="left" if heading in ("Run", "State") else "right", no_wrap=True)
        table.add_column("Settings", no_wrap=True, ratio=1)
        latest = runs[-max(3, self.console.height - 6) :]
        for run in sorted(latest, key=lambda run: (run.role, run.number)):
            cells = (state_of(run), _epoch(run), _loss(run), percent(self.validated(run)[1]))
            table.add_row(Text(printable(label(run))), *cells, Text(self.about(run)), style=_STYLES[run.state])
        return Group(table, "", bar)


def _epoch(run: Run) -> str:
    return f"{run.epochs}/{run.length}" if run.length else "-"


def _loss(run: Run) -> str:
    return f"{run.curve[-1].loss:.3f}" if run.curve and run.curve[-1].loss is not None else "-"


def _about(seconds: float | None) -> str:
    return "" if seconds is None else f", about {duration(seconds)} left"
