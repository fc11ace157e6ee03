"""What a search stores. The study, ASHA's rungs and the MLflow runs can all be rebuilt from these."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from pretune.config.keys import PARAMETER_PREFIX, key_of
from pretune.config.settings import SETTINGS
from pretune.data.dataset import Placement
from pretune.data.draw import Shots
from pretune.data.pixel_range import EACH, PixelRules, PixelScale
from pretune.data.provenance import Provenance
from pretune.features.variant import VARIED
from pretune.parts.core.parameter import Params, same_configuration
from pretune.training.history import TOO_COSTLY, Outcome, Point, Product, mean_outcome

if TYPE_CHECKING:
    from pretune.data.inspection import Picture
    from pretune.data.selection import Selection

FORMAT_VERSION = 3
"""Each format added fields, whose defaults are what the earlier ones meant."""

UNSTATED_SETTINGS = {
    "literal": True,
    "near_copies": False,
    "stratify": False,
    "deep_colour": False,
    "fourth_band": "alpha",
}
"""The values that a search ran with if it does not name these settings. They are not today's defaults."""

PROBE: Params = {"method": "linear_probe"}

Role = Literal["trial", "baseline", "confirmation", "refit", "probe", "train"]
Proposer = Literal["random", "tpe", "enqueue"]
State = Literal["running", "complete", "pruned", "failed"]


@dataclass
class Record:
    """One run. A record that is still `running` when a search starts was interrupted, and goes on."""

    role: Role
    number: int
    params: Params
    seed: int
    proposer: Proposer | None = None
    state: State = "running"
    started: float = 0.0
    ended: float = 0.0
    curve: list[Point] = field(default_factory=list)
    outcome: Outcome | None = None
    error: str | None = None
    shots: Shots | None = None
    draw: int | None = None
    """The seed of the draw of shots. Without these two, the run had the search's own."""
    source: int | None = None
    """The trial that this run confirms or refits."""
    datasets: dict[str, Outcome] = field(default_factory=dict)
    """If there are several, of which `outcome` is the mean."""
    seconds: float = field(default=0.0, compare=False)
    """Its own training time, with its part of any shared pass. Format 1 has none."""
    space: int = 1
    """The version of the space under which it first started."""
    is_retrained: bool = False
    """Whether it had won, and lost its prompt. No rung stops it the second time."""
    format_version: int = FORMAT_VERSION

    @property
    def epochs(self) -> int:
        return self.curve[-1].epoch if self.curve else 0

    @property
    def precision(self) -> str | None:
        """That of its scores, if it has any and they name it."""
        return self.outcome.provenance.precision if self.outcome else None

    @property
    def is_ruled_out(self) -> bool:
        """Whether it failed only in that it was above `max_gflops`."""
        return TOO_COSTLY in (self.error or "")

    @property
    def folds_only(self) -> bool:
        """Whether it trained only on folds of the base classes, and so has no test scores. A grid's cells have both."""
        return (
            self.proposer is not None and self.outcome is not None and self.outcome.provenance.select_on == "base_folds"
        )

    def add(self, point: Point) -> None:
        """A worker that cannot read its checkpoint starts over, and its points replace the earlier ones."""
        self.curve = [*(each for each in self.curve if each.epoch < point.epoch), point]

    def end(self, state: State, products: Mapping[str, Product]) -> None:
        outcomes = {name: product.outcome for name, product in products.items()}
        self.state, self.ended = state, time.time()
        self.outcome = mean_outcome([*outcomes.values()]) if outcomes else None
        self.datasets = outcomes if len(outcomes) > 1 else {}


@dataclass(frozen=True)
class SpaceVersion:
    """One version of a search's space, which lasts from one edit to the next."""

    parameters: dict[str, Any]
    """Its parameters, as a search file has them."""
    began: float
    """The Unix time at which it began. It is 0 for a search of format 1."""


@dataclass(frozen=True)
class Manifest:
    """The content of `search.json`, which says what a folder's records are results of.

    A search that an earlier release wrote lacks `spaces`, `backbones`, `unvaried` and `defaults` until it is resumed.
    """

    search_id: str
    """The id by which the search is known in MLflow."""
    identity: dict[str, Any]
    """Every setting that shapes the results, and the latest version's parameters, by key. A parameter that has a
    setting's name is under `parameters.NAME`.
    """
    data_fingerprint: str
    """A hash of the data."""
    backbone_fingerprint: str
    """A hash of the backbone's weights."""
    versions: dict[str, str]
    """The versions of the libraries, by name."""
    provenance: Provenance
    """The conditions behind the results."""
    datasets: list[str]
    """The names that the data sets' results are stored under."""
    draws: dict[str, str]
    """The data's fingerprint for each draw that was ever planned, by `shots/seed`."""
    latest: dict[str, Any]
    """Every setting as of the latest start, by key."""
    planned: int
    """The number of trials that the latest start asked for, or all that the space holds if that is fewer."""
    edition: int = 1
    """The edition of the defaults and of the shipped search files in which the search began."""
    redrawn: list[str] | None = None
    """Which of `train` and `val` have images that differ between seeds, once a start has had several seeds."""
    round: int = 1
    """The number of the round. A cross-validated search begins another whenever its data has changed."""
    leaders: list[Params] = field(default_factory=list)
    """The best configurations of the round before, which are tried first."""
    spaces: list[SpaceVersion] = field(default_factory=list)
    """Each version of the space."""
    backbones: dict[str, str] = field(default_factory=dict)
    """The fingerprint of each backbone that the search has ever had, by name."""
    unvaried: Params = field(default_factory=dict)
    """The backbone or the augmentation of the runs from before an edit made it a choice."""
    defaults: list[Params] = field(default_factory=list)
    """Each method's preset, under the latest version's fixed values."""
    module_folders: list[str] | None = None
    """Where the latest start found the user's own modules that the plugins import. It is `null` if the search comes
    from a release that recorded only the plugins and the passed classes themselves, and not the code that they use.
    """
    format_version: int = FORMAT_VERSION
    """The version of this format."""

    def __post_init__(self) -> None:
        """`latest` has every setting that its release knew. Any other key is a parameter, whatever it names today."""
        if self.identity.get("plugins"):
            identity = {key if key in self.latest else key_of(key): value for key, value in self.identity.items()}
            object.__setattr__(self, "identity", identity)
        for name in ("identity", "latest"):
            object.__setattr__(self, name, UNSTATED_SETTINGS | getattr(self, name))

    @property
    def shaping_settings(self) -> dict[str, Any]:
        """All of `identity` that is not among `parameters`."""
        of_parameters = {*map(key_of, self.parameters)}
        return {key: value for key, value in self.identity.items() if key not in of_parameters}

    @property
    def parameters(self) -> dict[str, Any]:
        """The latest version's. A backbone or an augmentation is among them if it is a choice."""
        return {
            key.removeprefix(PARAMETER_PREFIX): value
            for key, value in self.identity.items()
            if key not in SETTINGS or (key in VARIED and isinstance(value, list))
        }

    @property
    def knows_used_code(self) -> bool:
        return self.module_folders is not None

    @property
    def space_versions(self) -> list[SpaceVersion]:
        return self.spaces or [SpaceVersion(self.parameters, 0)]

    @property
    def once_given(self) -> frozenset[str]:
        """The parameters that any version of the space has fixed or searched."""
        return frozenset(name for version in self.space_versions for name in version.parameters)

    @property
    def known_backbones(self) -> dict[str, str]:
        return self.backbones or {self.identity["backbone"]: self.backbone_fingerprint}

    def in_todays_terms(self, record: Record) -> Record:
        """Give a record the choices that it predates, and its backbone the name that those weights have now."""
        if record.role == "probe":
            return record
        params = self.unvaried | record.params
        listed = self.parameters.get("backbone", [])
        if "backbone" in params and params["backbone"] not in listed:
            names = {self.backbones.get(name): name for name in listed}
            params["backbone"] = names.get(self.backbones.get(params["backbone"], ""), params["backbone"])
        return replace(record, params=params)

    def is_superseded(self, run: Record) -> bool:
        """Tell whether this is a run of a method's defaults that an edit has since changed or removed."""
        if run.role not in ("baseline", "confirmation") or run.source is not None or not self.spaces[1:]:
            return False
        is_current = any(same_configuration(params, run.params) for params in self.defaults)
        return not is_current and run.params["method"] != "zeroshot"

    def is_behind(self, other: Self) -> bool:
        """Tell whether another copy of this search has seen more edits."""
        return self.search_id == other.search_id and len(self.space_versions) < len(other.space_versions)

    def has_data_of(self, other: Self) -> bool:
        same_draws = all(other.draws.get(draw, fingerprint) == fingerprint for draw, fingerprint in self.draws.items())
        return self.data_fingerprint == other.data_fingerprint and same_draws


@dataclass(frozen=True)
class Listing:
    """A data set's classes and test images, in the order of the runs' predictions."""

    classes: list[str]
    base_count: int
    images: list[str]
    """Paths from the data's image folder."""
    labels: list[int]
    pixel_range: PixelScale = EACH
    pool: list[str] = field(default_factory=list)
    """The images that are cross-validated, if any."""
    pool_labels: list[int] = field(default_factory=list)
    contents: dict[str, str] = field(default_factory=dict, compare=False)
    """The start of the hash of each image that any draw uses, by path, to name those that change."""
    groups: list[int] = field(default_factory=list, compare=False)
    """The number of each test image's group. Without these, each image is on its own."""
    pool_groups: list[int] = field(default_factory=list, compare=False)
    placement: Placement = field(default_factory=Placement, compare=False)
    format_version: int = field(default=FORMAT_VERSION, compare=False)

    @classmethod
    def of(cls, selection: "Selection", *other_draws: "Selection") -> Self:
        from pretune.data.selection import group_numbers  # which reading a listing should not wait for

        classes, pool = selection.classes, selection.shots if selection.dataset.pooled else []
        contents = {name: digest for each in (selection, *other_draws) for name, digest in _contents(each).items()}
        groups = group_numbers([*pool, *selection.test])
        return cls(
            classes.names,
            classes.base_count,
            *_listed(selection.test),
            selection.pixels.pixel_range,
            *_listed(pool),
            contents,
            groups[len(pool) :],
            groups[: len(pool)],
            selection.dataset.placement,
        )

    @property
    def pixels(self) -> PixelRules:
        return PixelRules(self.pixel_range)

    @property
    def test_groups(self) -> list[int]:
        return self.groups or [*range(len(self.labels))]

    def has_images_of(self, selection: "Selection") -> bool:
        others = Listing.of(selection)
        same_files = not self.contents or others.contents.items() <= self.contents.items()
        return same_files and (others.images, others.pool) == (self.images, self.pool)


def _contents(selection: "Selection") -> dict[str, str]:
    return {each.example.name: each.digest[:12] for each in (*selection.shots, *selection.val, *selection.test)}


def _listed(pictures: "list[Picture]") -> tuple[list[str], list[int]]:
    return [picture.example.name for picture in pictures], [picture.example.label for picture in pictures]


def ended_trials(records: list[Record]) -> list[Record]:
    return [record for record in records if record.role == "trial" and record.state != "running"]


def ranked(records: list[Record]) -> list[Record]:
    """Return the complete trials, the best on validation images first. A pruned trial is never among them."""
    objectives = {
        record.number: record.outcome.objective
        for record in records
        if record.role == "trial" and record.state == "complete" and record.outcome
    }
    complete = [record for record in records if record.role == "trial" and record.number in objectives]
    return sorted(complete, key=lambda record: (-objectives[record.number], record.number))


def fitted(trial: Record, records: list[Record]) -> Record | None:
    """Return the run that trained a trial's configuration on all the base classes: itself, or any refit of it."""
    if not trial.folds_only:
        return trial
    refits = (each for each in records if (each.role, each.source, each.state) == ("refit", trial.number, "complete"))
    return next((refit for refit in refits if same_configuration(refit.params, trial.params)), None)
