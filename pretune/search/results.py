"""What a search or a single training returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pretune.data.provenance import Provenance
from pretune.prompts.parameter import Params
from pretune.search.records import Record
from pretune.training.history import Cost
from pretune.training.scores import Balanced, Score


@dataclass(frozen=True)
class Trial:
    """One ended run: a trial, a baseline, or a single training. Its fields are those of `--json`."""

    number: int
    state: str
    params: Params
    epochs: int
    val: Score
    test: Score
    balanced: Balanced | None
    provenance: Provenance | None
    trainable_parameters: int | None
    cost: Cost | None
    views: int | None
    prompt: str | None
    run_id: str | None
    error: str | None

    @classmethod
    def of(cls, record: Record, prompt: Path | None, run_id: str | None) -> Self:
        outcome = record.outcome
        return cls(
            record.number,
            record.state,
            record.params,
            record.epochs,
            outcome.val if outcome else Score(),
            outcome.test if outcome else Score(),
            outcome.balanced if outcome else None,
            outcome.provenance if outcome else None,
            outcome.trainable_parameters if outcome else None,
            outcome.cost if outcome else None,
            outcome.views if outcome else None,
            str(prompt) if prompt else None,
            run_id,
            record.error,
        )


@dataclass(frozen=True)
class SearchResult:
    """Its fields are those of `search --json`."""

    out: str
    tracking_uri: str
    run_id: str
    baselines: list[Trial]
    best: Trial | None
    """The complete trial with the highest validation H or balanced accuracy, if any is complete."""
    trials: list[Trial]
    provenance: Provenance
    exhausted: bool
    """Whether the search ended because every configuration has run."""
