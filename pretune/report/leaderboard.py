"""How a search ends: its leaders beside not searching at all."""

from collections import Counter
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from pretune.report.cells import percent, settings_text
from pretune.report.tables import table
from pretune.search.results import SearchResult, Trial
from pretune.search.space import Space

_LEADERS = 5
_HALVES = (">Val\nH", ">Test\nBase", ">Test\nNew", ">Test\nH")
_ALL_CLASSES = (">Val\nbalanced", ">Test\nbalanced", ">Test\naccuracy")


def summary(result: SearchResult, space: Space) -> Iterator[RenderableType]:
    complete = [trial for trial in result.trials if trial.state == "complete"]
    leaders = sorted(complete, key=lambda trial: (trial != result.best, -_objective(trial)))[:_LEADERS]
    balanced = any(trial.balanced for trial in (*result.trials, *result.baselines))
    grid = table(["Run", *(_ALL_CLASSES if balanced else _HALVES), "Settings"])
    grid.columns[0].no_wrap = True
    for rows, label in ((leaders, _trial_label), (result.baselines, _baseline_label)):
        for trial in rows:
            scores = map(percent, _scores(trial, balanced))
            settings = Text(settings_text(trial.params, space.searched))
            grid.add_row(label(trial), *scores, settings, style="bold" if trial == result.best else None)
        grid.add_section()
    yield grid
    remarks = _remarks(result, space, "balanced accuracy" if balanced else "H")
    yield Text("\n" + "\n".join([*remarks, *result.provenance.remarks()]))


def _objective(trial: Trial) -> float:
    return trial.balanced.val if trial.balanced else trial.val.h or 0


def _scores(trial: Trial, balanced: bool) -> tuple[float | None, ...]:
    if not balanced:
        return trial.val.h, trial.test.base, trial.test.new, trial.test.h
    return (trial.balanced.val, trial.balanced.test, trial.test.base) if trial.balanced else (None,) * 3


def _remarks(result: SearchResult, space: Space, objective: str) -> Iterator[str]:
    states = Counter(trial.state for trial in result.trials)
    counts = ", ".join(f"{states[state]} {state}" for state in ("complete", "pruned", "failed") if states[state])
    yield f"Trials: {counts or 'none'}." + (" Every configuration in the space has run." if result.exhausted else "")
    for runs, label in ((result.baselines, _baseline_label), (result.trials, _trial_label)):
        for failed in [trial for trial in runs if trial.error][:1]:
            yield f"{label(failed).capitalize()} failed. {failed.error}"
    if "epochs" in space.fixed:
        yield f"The defaults ran for this search's {space.fixed['epochs']} epochs."
    if result.best:
        rival = max(result.baselines, key=_objective)
        if _objective(rival) >= _objective(result.best):
            yield f"No trial beat {_baseline_label(rival)} on validation {objective}. That prompt: {rival.prompt}"
        yield f"Ranked by validation {objective} alone. Each row is one seed, and seeds can differ by several points."


def _trial_label(trial: Trial) -> str:
    return f"trial {trial.number}"


def _baseline_label(trial: Trial) -> str:
    return "zero-shot" if trial.params["method"] == "zeroshot" else f"{trial.params['method']} defaults"
