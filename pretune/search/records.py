"""What a search stores. The study, ASHA's rungs and the MLflow runs can all be rebuilt from these."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pretune.data.provenance import Provenance
from pretune.prompts.parameter import Params
from pretune.training.history import Outcome, Point

FORMAT_VERSION = 1

Role = Literal["trial", "baseline", "train"]
State = Literal["running", "complete", "pruned", "failed"]


@dataclass
class Record:
    """One run. A record that is still `running` when a search starts was interrupted, and runs again."""

    role: Role
    number: int
    params: Params
    seed: int
    proposer: Literal["random", "tpe"] | None = None
    state: State = "running"
    started: float = 0.0
    ended: float = 0.0
    curve: list[Point] = field(default_factory=list)
    outcome: Outcome | None = None
    error: str | None = None
    format_version: int = FORMAT_VERSION

    @property
    def epochs(self) -> int:
        return self.curve[-1].epoch if self.curve else 0

    @property
    def label(self) -> str:
        if self.role == "trial":
            return f"trial {self.number}"
        if self.params["method"] == "zeroshot":
            return "zero-shot"
        return str(self.params["method"]) + (" defaults" if self.role == "baseline" else "")


@dataclass(frozen=True)
class Manifest:
    """What a folder's records are results of."""

    search_id: str
    identity: dict[str, Any]
    """Every setting and parameter that shapes the results, by key."""
    data_fingerprint: str
    backbone_fingerprint: str
    versions: dict[str, str]
    provenance: Provenance
    format_version: int = FORMAT_VERSION


def ranked(records: list[Record]) -> list[Record]:
    """Return the complete trials, the best on validation images first. A pruned trial is never among them."""
    objectives = {
        record.number: record.outcome.objective
        for record in records
        if record.role == "trial" and record.state == "complete" and record.outcome
    }
    complete = [record for record in records if record.role == "trial" and record.number in objectives]
    return sorted(complete, key=lambda record: (-objectives[record.number], record.number))
