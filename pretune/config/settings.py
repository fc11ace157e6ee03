"""The settings: everything in a search file that is the same for all its trials."""

import re
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from pretune.backbone.names import BACKBONE_NAME, DEFAULT_BACKBONE, DEVICE
from pretune.data.classes import BaseClasses
from pretune.data.draw import Draw, Shots
from pretune.data.files import DEFAULT_FRAMES
from pretune.data.pixel_range import PixelRange
from pretune.data.reading import LAYOUTS, Reading
from pretune.data.sources import DIGITS
from pretune.kinds import (
    Configurations,
    Duration,
    FileList,
    Flag,
    Integer,
    Kind,
    NameList,
    NameMap,
    OneOf,
    Real,
    Several,
    Span,
    Text,
    Value,
)


@dataclass(frozen=True)
class Setting:
    """The declaration of one setting."""

    attribute: str
    default: Value | None
    kind: Kind
    help: str
    shapes_results: bool
    """If so, a search cannot be resumed with another value."""


def _setting(default: Value | None, kind: Kind, help: str, *, key: str = "", shapes_results: bool = True) -> Any:
    return field(default=default, metadata={"key": key, "declared": (kind, help, shapes_results)})


DATA = Text("a folder, a table of paths and labels, a benchmark's name, or digits")
PAPER_VAL_SHOTS = 4
CROSS_VALIDATION = "cross_validation"
OBJECTIVES = ("h", "base", "new", "all")
S3 = "s3://"
_STORAGE = Text(
    "a folder, or s3://BUCKET/PREFIX without keys or options",
    lambda text: bool(re.fullmatch(r"s3://[\w.-]+(/[^/?#]+)*/?", text) if "://" in text else text),
)
_COLUMN = Text("a heading, or a number from 1")
_SHOTS = Integer(1, 1_000_000, or_word="all")
_SEED = Integer(0, 2**32 - 1)
# So far apart that searches with nearby seeds do not confirm on each other's draws.
_FRESH_SEED_STEP = 1000


@dataclass(frozen=True)
class Settings:
    """The value of every setting, each declared with its default, its kind and its help."""

    data: str | list[str] = _setting(DIGITS, Several(DATA), "The images. Several data sets are scored by their mean.")
    backbone: str = _setting(DEFAULT_BACKBONE, BACKBONE_NAME, "The frozen model. A list is a choice for the trials.")
    layout: str = _setting(
        "auto", OneOf(LAYOUTS), "What a data folder holds: folders of classes, of splits or of batches, or a table."
    )
    path_column: str | None = _setting(None, _COLUMN, "A table's column of paths.", key="columns.path")
    label_column: str | None = _setting(None, _COLUMN, "A table's column of labels.", key="columns.label")
    split_column: str | None = _setting(None, _COLUMN, "A table's column of splits, or none.", key="columns.split")
    base_classes: BaseClasses = _setting(
        "half", NameList(("half", "all")), "The classes that are trained on. The others are the new ones."
    )
    class_names: dict[str, str] | None = _setting(None, NameMap(), "Words for the model in place of the data's labels.")
    descriptions: str | None = _setting(
        None, Text("a YAML or JSON file's path"), "Your own sentences about each class, for the frozen model to read."
    )
    skip_broken: bool = _setting(
        False, Flag(), "Leave out images that cannot be read, rather than stop.", shapes_results=False
    )
    shots: Shots | list[Shots] = _setting(16, Several(_SHOTS), "Training images a class, at most. A list needs a grid.")
    val_shots: Shots = _setting(16, _SHOTS, "Validation images a class, at most.")
    test_shots: Shots = _setting("all", _SHOTS, "Test images a class, at most.")
    seed: int = _setting(1, _SEED, "Seeds the draw of shots, the sampler and every trial.")
    seeds: list[int] | None = _setting(
        None, Several(_SEED, or_one=False), "A grid runs each cell once for each, with that seed's draw of shots."
    )
    augment: str | None = _setting(
        None,
        OneOf(("reference", "mild", "light", "none")),
        "For training images. Unset, it is reference, or none for digits. A list is a choice for the trials.",
    )
    views: int | Literal["all"] = _setting(
        8,
        Integer(1, 10_000, or_word="all"),
        "Augmented views of each shot, which the epochs cycle through. With all, each epoch has its own.",
    )
    resize: str = _setting(
        "backbone", OneOf(("backbone", "pad")), "Fit images the backbone's own way, or pad them and cut nothing off."
    )
    pixel_range: list[float] | None = _setting(
        None, Span(), "Black and white in images of more than 8 bits. Unset, the training images decide."
    )
    frames: int = _setting(DEFAULT_FRAMES, Integer(1, 1024), "Frames of each video, evenly spaced.")
    precision: str | None = _setting(
        None,
        OneOf(("float32", "bfloat16")),
        "Of the frozen products. Unset, it is float32 on a CPU and mixed on a GPU.",
    )
    device: str = _setting(
        "auto", DEVICE, "What to compute on. auto takes a GPU if torch can use one.", shapes_results=False
    )
    share_passes: str = _setting(
        "auto",
        OneOf(("auto", "all", "none")),
        "Which runs may train together in one pass through the text tower. auto means the sampled trials.",
        shapes_results=False,
    )
    cuda_graphs: bool = _setting(
        False, Flag(), "Replay text-only steps as CUDA graphs. Untested.", shapes_results=False
    )
    plugins: list[str] | None = _setting(None, FileList(), "Files with parts of your own. They are run.")
    trials: int = _setting(24, Integer(1, 1_000_000), "Trials to run, baselines aside.", shapes_results=False)
    enqueue: list[dict[str, Value]] | None = _setting(
        None,
        Configurations(),
        "Configurations to try first, once each. What they leave out is sampled.",
        shapes_results=False,
    )
    equal_budget: str | None = _setting(
        None,
        Text("the name of a parameter with a list of values"),
        "Give each of its values the same number of trials, with a sampler and rungs of its own, and confirm its best.",
        shapes_results=False,
    )
    equal_time: float | None = _setting(
        None, Duration(), "Give each of those values so much training time, whatever trials says.", shapes_results=False
    )
    objective: str = _setting(
        "h", OneOf(OBJECTIVES), "The validation score to maximise. Without new classes, it is the balanced accuracy."
    )
    max_gflops: float | None = _setting(
        None, Real(0, low_allowed=False), "Rule out whatever takes more GFLOPs than this to classify an image."
    )
    sampler: str = _setting(
        "tpe", OneOf(("tpe", "random", "grid")), "How trials are proposed. A grid runs every configuration, unpruned."
    )
    select_on: str = _setting(
        "val",
        OneOf(("val", "base", "base_folds", CROSS_VALIDATION, "none")),
        "Choose on validation images of all classes, of the base classes, or of folds of those. A grid may choose "
        f"nothing. {CROSS_VALIDATION} makes a calibrated classifier of all the images.",
    )
    protocol: str | None = _setting(None, OneOf(("paper",)), "Fix what makes results comparable with published ones.")
    confirm: bool = _setting(
        False,
        Flag(),
        "Rerun the leaders and the defaults on fresh seeds. A map of the next two keys also turns it on.",
        shapes_results=False,
    )
    confirm_top: int = _setting(
        3,
        Integer(1, 100),
        "Leaders to rerun, unless equal_budget decides them.",
        key="confirm.top",
        shapes_results=False,
    )
    confirm_seeds: int = _setting(3, Integer(2, 100), "Reruns of each.", key="confirm.seeds", shapes_results=False)
    asha: bool = _setting(True, Flag(), "Stop weak trials early. A map of the next two keys also turns it on.")
    first_rung: float = _setting(
        0.2, Real(0.01, below=1), "The share of its epochs after which a trial is first judged.", key="asha.first_rung"
    )
    reduction: float = _setting(
        2.0, Real(1.1, below=100), "About one trial in this many passes a rung.", key="asha.reduction"
    )
    cpu: float | None = _setting(None, Real(0.01), "Cores a worker.", key="resources.cpu", shapes_results=False)
    gpu: float | None = _setting(
        None,
        Real(0),
        "The share of a GPU a worker, up to 1. Unset, it is from 0.25 to 1, so that every card is used.",
        key="resources.gpu",
        shapes_results=False,
    )
    pack: bool = _setting(
        False,
        Flag(),
        "Set that share from the memory that the largest trial is measured to take. Untested.",
        key="resources.pack",
        shapes_results=False,
    )
    concurrency: int | None = _setting(
        None,
        Integer(1, 10_000),
        "Trials at once. Unset, as many as fit, and for tpe up to a quarter of the trials, or one a GPU.",
        shapes_results=False,
    )
    time_limit: float | None = _setting(
        None, Duration(), "No trial starts once the command has run this long.", shapes_results=False
    )
    storage: str | None = _setting(
        None, _STORAGE, "Where a copy of the results is kept, to resume from on any machine.", shapes_results=False
    )

    @property
    def sources(self) -> list[str]:
        return self.data if isinstance(self.data, list) else [self.data]

    @property
    def reading(self) -> Reading:
        return Reading(self.layout, self.path_column, self.label_column, self.split_column)

    @property
    def pixel_scale(self) -> PixelRange | None:
        return (self.pixel_range[0], self.pixel_range[1]) if self.pixel_range else None

    @property
    def chooses(self) -> bool:
        """Among several numbers of shots, the most would win, which says nothing."""
        return self.select_on != "none" and not isinstance(self.shots, list)

    @property
    def cross_validates(self) -> bool:
        return self.select_on == CROSS_VALIDATION

    @property
    def on_folds(self) -> bool:
        """Whether validation scores come from folds, of either the classes or the images."""
        return self.select_on in ("base_folds", CROSS_VALIDATION)

    @property
    def may_use_gpu(self) -> bool:
        return self.device != "cpu" and self.gpu != 0

    def trials_at_once(self, cards: int = 0) -> int:
        """TPE learns only from trials that have ended, and so holds most back. But no GPU stays idle for that."""
        held_back = max(1, self.trials // 4, min(cards, self.trials))
        return self.concurrency or (held_back if self.sampler == "tpe" else self.trials)

    @property
    def draws(self) -> list[Draw]:
        """Those that trials run on. Baselines take the first."""
        every = self.shots if isinstance(self.shots, list) else [self.shots]
        return [Draw(shots, seed) for seed in self.seeds or [self.seed] for shots in every]

    @property
    def fresh_draws(self) -> list[Draw]:
        """Those that confirmation runs on."""
        steps = range(1, self.confirm_seeds + 1) if self.confirm else ()
        return [Draw(self.draws[0].shots, (self.seed + _FRESH_SEED_STEP * step) % 2**32) for step in steps]

    def draw_of(self, shots: Shots | None, seed: int | None) -> Draw:
        """Return a record's draw, which is the first if it names none."""
        return self.draws[0] if shots is None or seed is None else Draw(shots, seed)


SETTINGS = {
    each.metadata["key"] or each.name: Setting(each.name, getattr(Settings, each.name), *each.metadata["declared"])
    for each in fields(Settings)
}
"""By their keys in a search file, where `asha.reduction` is `reduction` inside the map `asha`."""

DEFAULTS = {key: setting.default for key, setting in SETTINGS.items()}


def defaults_in(edition: int) -> dict[str, Any]:
    return DEFAULTS | ({"asha.first_rung": 0.33} if edition == 1 else {})
