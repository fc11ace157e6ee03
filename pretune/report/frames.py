"""`load_search(...).to_dataframe()` gives a row for each run, of any role and state.

A value that a run lacks is missing. A column has the same type in every
search, even if all its values are missing. These are the columns.

- `role`, `number`, `state`, `row`, `source`, `space`, `epochs`, `prompt` and `error` are as in
  [a run's JSON](#runresult), except that `state` may also be `running`.
  `name` is what pretune calls the run, such as `trial 3`.
- `seed` is the seed of its training. `draw` and `shots` are the seed and the size of its draw of images.
- `objective` is the validation score that it was ranked by. A pruned trial's is from an earlier epoch.
- `val_base`, `val_new`, `val_h`, `val_all` and `val_balanced` are its validation scores. `test_base`, `test_new`,
  `test_h`, `test_all` and `test_balanced` are its test scores. With several data sets, each also has columns of its
  own, such as `test_h_eurosat`.
- `seconds` is its own training time. `started` and `ended` are in UTC.
- `trainable_parameters` is its size. `flops` and `milliseconds` are the cost of classifying one image.
- `params_NAME` has the value of each parameter that applies to it.

`.curves()` gives a row for each epoch of each run. Its columns are `role`, `number`, `name`, `epoch`, `loss`,
`objective`, `val_base`, `val_new`, `val_h` and `val_all`. Only some epochs are validated.
"""

from dataclasses import asdict
from typing import Any

import pandas

from pretune.decision.search import Search
from pretune.results import EpochScore, Result, Score
from pretune.store.run import Run, label

_Row = dict[str, Any]

_HALVES = [*asdict(Score())]
_SCORES = [f"{split}_{part}" for split in ("val", "test") for part in (*_HALVES, "balanced")]
_RUN = {"role": "object", "number": "int64", "name": "object"}
_RUN_COLUMNS = {
    **_RUN,
    "state": "object",
    "row": "object",
    "source": "Int64",
    "space": "int64",
    "seed": "uint64",
    "draw": "int64",
    "shots": "object",
    "epochs": "int64",
    **dict.fromkeys(["objective", *_SCORES, "seconds", "started", "ended"], "float64"),
    "trainable_parameters": "Int64",
    "flops": "float64",
    "milliseconds": "float64",
    "prompt": "object",
    "error": "object",
}
_CURVE_COLUMNS = {
    **_RUN,
    "epoch": "int64",
    **dict.fromkeys(["loss", "objective", *(f"val_{part}" for part in _HALVES)], "float64"),
}


def runs_frame(search: Search) -> pandas.DataFrame:
    records = search.runs
    runs = _frame([_run_row(run, search) for run in records], _RUN_COLUMNS)
    for moment in ("started", "ended"):
        runs[moment] = pandas.to_datetime(runs[moment], unit="s", utc=True)
    datasets = search.manifest.datasets if search.manifest.datasets[1:] else []
    scores = [
        _frame([_scores(run.results.get(name)) for run in records], dict.fromkeys(_SCORES, "float64")).add_suffix(
            f"_{name}"
        )
        for name in datasets
    ]
    names = dict.fromkeys([*search.space.searched, *(name for run in records for name in run.params)])
    params = pandas.DataFrame([run.params for run in records], columns=[*names]).add_prefix("params_")
    return pandas.concat([runs, *scores, params], axis="columns")


def curves_frame(search: Search) -> pandas.DataFrame:
    rows = [_naming(run) | _point_row(point) for run in search.runs for point in run.curve]
    return _frame(rows, _CURVE_COLUMNS)


def _frame(rows: list[_Row], types: dict[str, str]) -> pandas.DataFrame:
    columns = {name: pandas.Series([row.get(name) for row in rows], dtype=kind) for name, kind in types.items()}
    return pandas.DataFrame(columns)


def _naming(run: Run) -> _Row:
    return {"role": run.role, "number": run.number, "name": label(run)}


def _run_row(run: Run, search: Search) -> _Row:
    draw, prompt = run.drawn, search.folder.prompt_path(run)
    row = _naming(run) | {
        "state": run.state,
        "row": run.row,
        "source": run.source,
        "space": run.space,
        "seed": run.seed,
        "draw": draw.seed,
        "shots": draw.shots,
        "epochs": run.epochs,
        "seconds": run.seconds or None,
        "started": run.started or None,
        "ended": run.ended or None,
        "prompt": str(prompt) if prompt else None,
        "error": run.error,
    }
    if result := run.result:
        row |= {"objective": result.validated, "trainable_parameters": result.trainable_parameters}
        row |= asdict(result.cost) if result.cost else {}
    return row | _scores(result)


def _scores(result: Result | None) -> _Row:
    if result is None:
        return {}
    balanced = asdict(result.balanced) if result.balanced else {}
    row = {f"{split}_balanced": value for split, value in balanced.items()}
    return row | _score_row("val", result.val) | _score_row("test", result.test)


def _point_row(point: EpochScore) -> _Row:
    objective = None if point.objective is None else round(point.objective, 2)
    return {"epoch": point.epoch, "loss": point.loss, "objective": objective} | _score_row("val", point.val or Score())


def _score_row(split: str, score: Score) -> _Row:
    return {f"{split}_{part}": value for part, value in vars(score).items()}
