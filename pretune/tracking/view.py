"""What MLflow's list of runs shows: which rows, in which order, and with which columns and charts."""

import hashlib
import json
import time
from dataclasses import dataclass, field
from typing import Any, Self

from pretune.decision.search import Search
from pretune.tracking.contents import SUPERSEDED_TAG
from pretune.tracking.runs import PARENT_TAG
from pretune.tracking.store import Store

_NAME_COLUMN = "attributes.`Run Name`"
_NO_PARTS = "tags.`pretune.role` != 'dataset'"
_SECTIONS = [
    {"uuid": "search", "name": "Search", "display": True, "columns": 1, "cardHeight": 480},
    {"uuid": "curves", "name": "Curves", "display": True, "columns": 2},
]


@dataclass(frozen=True)
class View:
    """A state of that list, in the terms of MLflow's own pages."""

    name: str
    rows: dict[str, str]
    """The filter and the order, which are all that a link can say."""
    layout: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_search(cls, search: Search, parent_id: str) -> Self:
        objective, versions = search.settings.objective, len(search.manifest.spaces)
        ranked_by = f"val/{search.val_metric}"
        tests = ["balanced"] if search.on_all_classes else dict.fromkeys([objective, "h", "base", "new", "all"])
        params = [*search.definition.varied, *(["shots"] if isinstance(search.settings.shots, list) else [])]
        columns = [f"metrics.`{name}`" for name in (ranked_by, *(f"test/{name}" for name in tests), "seconds")]
        columns += [f"params.`{name}`" for name in params]
        name = search.name
        if versions > 1:
            columns.append("tags.`pretune.space`")
            name += f", space {versions}"
        halves = ["val/base", "val/new", "val/h"] if search.validates_new else []
        axes = [*(half for half in halves if half != ranked_by), ranked_by]  # the last gives the lines their colour
        counted = f" AND tags.`{SUPERSEDED_TAG}` = 'false'" if search.outdated else ""
        rows = _rows(f"tags.`{PARENT_TAG}` = '{parent_id}'{counted}", ranked_by)
        return cls(name, rows, _columns(columns) | _charts(params, axes))

    @classmethod
    def of_store(cls, store: Store) -> Self:
        """Return a view of every search, in the order that suits the latest."""
        found = store.client.search_runs([store.experiment_id], "metrics.`val/base` >= 0", max_results=1)
        metrics, tags = (found[0].data.metrics, found[0].data.tags) if found else ({}, {})
        ranked_by = "val/balanced" if "val/balanced" in metrics else f"val/{tags.get('pretune.objective', 'h')}"
        # Leaving out the parents unfolds their children.
        return cls("every search", _rows("tags.`pretune.role` != 'search'", ranked_by))

    @property
    def state(self) -> str:
        return json.dumps(self.rows | self.layout)

    @property
    def key(self) -> str:
        """It changes with the view, as when another parameter is searched."""
        return hashlib.sha256(self.state.encode()).hexdigest()[:16]

    def save(self, store: Store) -> None:
        """Add it to the experiment's saved views. If it is there, the user may have changed it, and it stays."""
        tag = f"mlflow.sharedViewState.{self.key}"
        if tag not in store.client.get_experiment(store.experiment_id).tags:
            saved = {"name": self.name, "createdAt": int(time.time() * 1000), "state": self.state}
            store.client.set_experiment_tag(store.experiment_id, tag, json.dumps(saved))


def _rows(condition: str, ranked_by: str) -> dict[str, str]:
    return {"searchFilter": f"{condition} AND {_NO_PARTS}", "orderByKey": f"metrics.`{ranked_by}`"}


def _columns(columns: list[str]) -> dict[str, Any]:
    return {"selectedColumns": columns, "columnOrder": [_NAME_COLUMN, *columns], "columnWidths": {_NAME_COLUMN: 340}}


def _charts(params: list[str], scores: list[str]) -> dict[str, Any]:
    """MLflow adds a chart of each metric by itself, but would draw only the first ten runs."""
    parallel = {
        "uuid": "parallel",
        "type": "PARALLEL",
        "metricSectionId": "search",
        "selectedParams": params,
        "selectedMetrics": scores,
    }
    curves = [_curve(metric) for metric in (scores[-1], "train/loss")]
    return {
        "runsHiddenMode": "SHOW_ALL",
        "compareRunSections": _SECTIONS,
        "compareRunCharts": [parallel, *curves] if params else curves,
        "isAccordionReordered": True,
    }


def _curve(metric: str) -> dict[str, Any]:
    return {
        "uuid": f"curve-{metric.replace('/', '-')}",
        "type": "LINE",
        "metricSectionId": "curves",
        "metricKey": metric,
        "xAxisKey": "step",
        "scaleType": "linear",
        "lineSmoothness": 0,
    }
