"""Each run of a search is a child of that parent.

Its `pretune.role` is `trial`, `baseline`, `confirmation`, `refit` or `probe`, and `pretune.number` counts the runs of
that role. `pretune.search` is its search's id, and `pretune.objective` is that search's objective. `pretune.space` is
the version of the space under which it started. The run with the best prompt has the tag `pretune.is_winner`.

Its parameters are those of its configuration, with its number of `shots` and the seed of its `draw`. MLflow's charts
hide a run that lacks a parameter. So a searched parameter that does not apply is logged as `n/a`. If it is a number, it
is logged as a blank, which is drawn at 0.

With several data sets, a child's scores and prompt on each one are a further run, whose role is `dataset`.
`pretune.dataset` names the data set, and `pretune.part_of` is the role of that child.

`pretune train` logs a single run with the role `train`, which appears when it ends. It is like a child, and also has a
parent's settings, versions and fingerprints.
"""

from dataclasses import replace

from pretune.config.space import Dimension, Range
from pretune.decision.search import Search
from pretune.results import EpochScore
from pretune.store.run import Run, label, settings_text
from pretune.tracking.child import Contents
from pretune.tracking.parent import SEARCH_TAG
from pretune.tracking.runs import PARENT_TAG, params_of, tags_of

_LONGEST_NAME = 240  # MLflow's limit, less the winner's mark


def contents_of(
    search: Search, parent_id: str, run: Run, dataset: str | None, *, is_interrupted: bool = False
) -> Contents:
    """With a `dataset`, return the record's part on that one."""
    state = "interrupted" if is_interrupted else run.state
    shown = _part(run, dataset) if dataset else search.folder.rewound(run)
    params = child_params(search, run)
    tags = tags_of(shown) | search_tags(search, run)
    tags |= {PARENT_TAG: parent_id, "pretune.number": str(run.number), "pretune.state": state}
    if dataset:
        params["data"] = dataset
        tags |= {"pretune.role": "dataset", "pretune.part_of": run.role, "pretune.dataset": dataset}
    name = _name(search, run, dataset, state)
    return Contents(shown, name, params, tags, search.folder.prompt_path(run, dataset))


def child_params(search: Search, run: Run) -> dict[str, str]:
    draw = run.drawn
    idle = {name: _idle(dimension) for name, dimension in search.space.searched.items()}
    return idle | {"shots": str(draw.shots), "draw": str(draw.seed)} | params_of(run)


def search_tags(search: Search, run: Run) -> dict[str, str]:
    return {
        SEARCH_TAG: search.manifest.search_id,
        "pretune.select_on": search.settings.select_on,
        "pretune.objective": search.settings.objective,
        "pretune.space": str(run.space),
    }


def _part(run: Run, dataset: str) -> Run:
    result = run.datasets[dataset]
    curve = [EpochScore(run.epochs, None, result.val, result.objective)]
    return replace(run, results={dataset: result}, curve=curve, seconds=0)


def _name(search: Search, run: Run, dataset: str | None, state: str) -> str:
    parts = [label(run), f"on {dataset}" if dataset else ""]
    if state in ("pruned", "interrupted"):  # the UI draws a stopped run like a failed one
        parts.append(f"({state})")
    if run.role == "trial" or run.params["method"] == "zeroshot":
        parts.append(settings_text(run.params, search.space.searched))
    if run.role in ("trial", "probe") and isinstance(search.settings.shots, list):
        parts.append(f"shots={run.shots}")
    if run.role == "trial" and search.settings.seeds:
        parts.append(f"seed={run.seed}")
    return " ".join(filter(None, parts))[:_LONGEST_NAME]


def _idle(dimension: Dimension) -> str:
    """Return what stands for a searched parameter in a run to which it does not apply.

    MLflow's parallel coordinates hide a run that lacks a parameter, and on an axis of both numbers and words they
    hide whichever are fewer. A blank counts as a number there, and is drawn at 0.
    """
    numbers = isinstance(dimension, Range) or all(type(value) in (int, float) for value in dimension.values)
    return "" if numbers else "n/a"
