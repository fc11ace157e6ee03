"""Trials against each other: the leaderboard, and Base against New."""

from matplotlib.axes import Axes

from pretune.decision.search import Search
from pretune.errors import some
from pretune.report.page.blocks import ACCENT, RIVAL, Chart, Section, Table, dots, draw, fits_the_page
from pretune.report.runs import (
    baselines,
    given_up,
    heading,
    is_edited,
    merit,
    metric,
    objective,
    state_of,
    value_cell,
    whole_space,
)
from pretune.report.sheets import Cell, Sheet
from pretune.store.run import Run, ended_trials, fitted, ranked, settings_text, subject

_LEADERS = 10


def leaderboard_section(search: Search) -> Section:
    settings, trials = search.settings, ended_trials(search.runs)
    if settings.chooses:
        trials.sort(key=lambda trial: merit(trial, settings), reverse=True)
    probes = [each for each in search.runs if each.role == "probe" and each.draw == settings.draws[0].seed]
    rivals = [*baselines(search, zero_shot=False), *baselines(search, zero_shot=True), *probes]
    if not trials and not rivals:
        return Section.absent("Leaderboard", "No run has ended yet.")

    ranks = {trial.number: rank for rank, trial in enumerate(trials, 1) if trial.state == "complete"}
    leaders = trials[:_LEADERS]
    shown = _sheet([*leaders, *rivals], ranks, search)
    if not fits_the_page(shown):
        shown = _sheet([*leaders, *rivals], ranks, search, joins_settings=True)
    strong = leaders.index(search.winning_trial) if search.winning_trial in leaders else None
    table = Table(shown, _caption(search, trials), strong=strong)
    return Section("Leaderboard", [table], {"leaderboard": _sheet([*trials, *rivals], ranks, search)})


def pareto_section(search: Search) -> Section:
    title, trials = "Base against New", ranked(search.runs)
    if not search.validates_new:
        return Section.absent(title, "No new class was validated on (select_on: base).", "half")
    if not trials:
        return Section.absent(title, "No trial is complete.", "half")
    front = pareto_front(trials)

    def paint(axes: Axes) -> None:
        dots(axes, [*map(_halves, trials)], ACCENT, "complete trial")
        bases, news = zip(*map(_halves, front), strict=True)
        axes.step(bases, news, "o-", color=ACCENT, linewidth=1, ms=9, mfc="none", label="Pareto front")
        dots(axes, [*map(_halves, baselines(search, zero_shot=False))], RIVAL, "defaults", "D")
        dots(axes, [*map(_halves, baselines(search, zero_shot=True))], RIVAL, "zero-shot", "^")

    names = [str(trial.number) for trial in front]
    caption = "Validation scores, not test. No trial beats one on the front at both Base and New. "
    caption += f"From left to right it has trial{'s' if len(front) > 1 else ''} {', '.join(names[:12])}"
    caption += " and more." if names[12:] else "."
    if search.settings.validation.needs_refit:
        caption += " Held-out base classes stand in for New here."
    svg = draw(paint, "Validation Base (%)", "Validation New (%)")
    scores = [*dict.fromkeys(["Val Base", "Val New", "Val H", heading(search)])]
    searched = whole_space(search).searched
    rows: list[list[Cell]] = [
        [subject(trial), *map(_scores(trial, search).get, scores), settings_text(trial.params, searched)]
        for trial in front
    ]
    sheet = Sheet(["Run", *scores, "Settings"], rows)
    return Section(title, [Chart(svg, "Each trial's Base and New", caption)], {"pareto-front": sheet}, "half")


def pareto_front(trials: list[Run]) -> list[Run]:
    """Return those that no other beats on one half and matches on the other, by rising Base."""
    front: list[Run] = []
    for trial in sorted(trials, key=_halves, reverse=True):
        if not front or _halves(trial)[1] > _halves(front[-1])[1] or _halves(trial) == _halves(front[-1]):
            front.append(trial)
    return front[::-1]


def _sheet(runs: list[Run], ranks: dict[int, int], search: Search, *, joins_settings: bool = False) -> Sheet:
    """Each searched parameter has a column, unless they are joined in one that can wrap."""
    settings, searched = search.settings, whole_space(search).searched
    wanted = {
        "Rank": settings.chooses,
        "Shots": isinstance(settings.shots, list),
        "Seed": bool(settings.seeds),
        "Space": is_edited(search),
    }
    possible = ["Rank", "Run", "State", "Epochs", *_score_headings(search), "Shots", "Seed", "Space"]
    headings = [name for name in possible if wanted.get(name, True)]

    def row(run: Run) -> list[Cell]:
        cells = _scores(run, search)
        cells["Rank"] = ranks.get(run.number) if run.role == "trial" else None
        cells |= {"Run": subject(run), "State": state_of(run), "Epochs": run.epochs or None}
        cells |= {"Shots": run.shots, "Seed": run.seed, "Space": run.space}
        is_untrained = run.role != "trial" and run.params["method"] in ("zeroshot", "linear_probe")
        if joins_settings:
            return [*map(cells.get, headings), None if is_untrained else settings_text(run.params, searched)]
        values = [None if is_untrained else value_cell(run.params.get(name)) for name in searched]
        return [*map(cells.get, headings), *values]

    return Sheet([*headings, *(["Settings"] if joins_settings else searched)], [*map(row, runs)])


def _halves(run: Run) -> tuple[float, float]:
    assert run.result
    return run.result.val.base or 0.0, run.result.val.new or 0.0


def _score_headings(search: Search) -> list[str]:
    if search.on_all_classes:
        return ["Val balanced", "Test balanced", "Test accuracy"]
    val = ["Val H", "Val Base", "Val New"] if search.validates_new else []
    test = ["Test H", "Test Base", "Test New", "Test All"]
    return [*dict.fromkeys([heading(search), *val, heading(search, "test"), *test])]


def _scores(run: Run, search: Search) -> dict[str, Cell]:
    tested = fitted(run, search.runs) or run
    if not (run.result and tested.result):
        return {}
    val, test, balanced = run.result.val, tested.result.test, tested.result.balanced
    return {
        "Val H": val.h,
        "Val Base": val.base,
        "Val New": val.new,
        "Test balanced": balanced.test if balanced else None,
        "Test accuracy": test.base,
        "Test H": test.h,
        "Test Base": test.base,
        "Test New": test.new,
        "Test All": test.all,
        # Last, to replace the same score above: over several data sets, the two means can round apart.
        heading(search): objective(run),
    }


def _caption(search: Search, trials: list[Run]) -> str:
    settings = search.settings
    outside = [subject(trial) for trial in trials[:_LEADERS] if given_up(trial.params, search)]
    sentences = {
        f"The first {_LEADERS} of {len(trials):,} trials, then what needs no search.": len(trials) > _LEADERS,
        "In the grid's order, since nothing was to be chosen.": not settings.chooses,
        f"Ranked by validation {metric(search)}, never by test. Each row is one run, so the top is partly luck.": (
            settings.chooses
        ),
        "The shaded row is the winner.": search.winning_trial in trials[:_LEADERS],
        "The winning prompt is a rerun or an ensemble, so its scores are not in this table.": bool(
            search.winner and not search.winning_trial
        ),
        "Pruned trials have their scores from where they stopped, and no rank.": any(
            trial.state == "pruned" for trial in trials[:_LEADERS]
        ),
        "A trial that trained only on folds has no test scores until it is refitted.": any(
            trial.folds_only for trial in trials
        ),
        "Scores are means over the data sets.": len(settings.sources) > 1,
        "Space is the version of the space under which a run started.": is_edited(search),
        f"Outside the latest version: {some(outside, _LEADERS)}.": bool(outside),
    }
    return " ".join(filter(sentences.get, sentences))
