"""How a search ends: its leaders beside not searching at all."""

from collections import Counter
from collections.abc import Iterator

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from pretune.report.cells import percent, settings_text
from pretune.search.results import SearchResult, Trial
from pretune.search.space import Space

_LEADERS = 5


def summary(result: SearchResult, space: Space) -> Iterator[RenderableType]:
    complete = [trial for trial in result.trials if trial.state == "complete"]
    leaders = sorted(complete, key=lambda trial: (trial != result.best, -(trial.val.h or 0)))[:_LEADERS]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column("Run", no_wrap=True)
    for heading in ("Val\nH", "Test\nBase", "Test\nNew", "Test\nH"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Settings", overflow="fold")
    for rows, label in ((leaders, _trial_label), (result.baselines, _baseline_label)):
        for trial in rows:
            scores = map(percent, (trial.val.h, trial.test.base, trial.test.new, trial.test.h))
            settings = Text(settings_text(trial.params, space.searched))
            table.add_row(label(trial), *scores, settings, style="bold" if trial == result.best else None)
        table.add_section()
    yield table
    yield Text("\n" + "\n".join(_remarks(result, space)))


def _remarks(result: SearchResult, space: Space) -> Iterator[str]:
    states = Counter(trial.state for trial in result.trials)
    counts = ", ".join(f"{states[state]} {state}" for state in ("complete", "pruned", "failed") if states[state])
    yield f"Trials: {counts or 'none'}." + (" Every configuration in the space has run." if result.exhausted else "")
    for runs, label in ((result.baselines, _baseline_label), (result.trials, _trial_label)):
        for failed in [trial for trial in runs if trial.error][:1]:
            yield f"{label(failed).capitalize()} failed. {failed.error}"
    if "epochs" in space.fixed:
        yield f"The defaults ran for this search's {space.fixed['epochs']} epochs."
    if result.best:
        rival = max(result.baselines, key=lambda baseline: baseline.val.h or 0)
        if (rival.val.h or 0) >= (result.best.val.h or 0):
            yield f"No trial beat {_baseline_label(rival)} on validation H. That prompt: {rival.prompt}"
        yield "Ranked by validation H alone. Each row is one seed, and seeds can differ by several points."


def _trial_label(trial: Trial) -> str:
    return f"trial {trial.number}"


def _baseline_label(trial: Trial) -> str:
    return "zero-shot" if trial.params["method"] == "zeroshot" else f"{trial.params['method']} defaults"
