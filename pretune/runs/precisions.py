"""Runs that were computed in different precisions, and so do not compare exactly."""

from collections.abc import Iterable

from pretune.runs.records import Record


def precision_remarks(runs: Iterable[Record]) -> list[str]:
    """A search holds to one precision, unless a release that did not has begun it."""
    precisions = {run.precision for run in runs if run.outcome}
    named = " and ".join(sorted(filter(None, precisions)))
    if len(precisions) < 2:
        return []
    if None in precisions:
        return [
            f"Some runs are in {named} and the others do not name their precision, so they may not compare exactly."
        ]
    return [f"Its runs are in different precisions, {named}, and so do not compare exactly."]
