"""The settings: everything in a search file that is the same for all its trials."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

from pretune.backbone.names import BACKBONE_NAME, DEFAULT_BACKBONE, DEVICE, ENCODER_NAME, FLOATS, INT8, Precisions
from pretune.data.classes import BaseClasses
from pretune.data.dataset import LAYOUTS, Grouping, Reading
from pretune.data.draw import Draw, Shots
from pretune.data.files import DEFAULT_FRAMES
from pretune.data.pixel_range import PixelRules, PixelScale
from pretune.data.sources import DIGITS
from pretune.data.validation import VALIDATIONS, Validation
from pretune.kinds import (
    Configurations,
    Duration,
    FigureMap,
    FileList,
    Flag,
    Integer,
    Kind,
    NameList,
    NameMap,
    OneOf,
    Real,
    RowMap,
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


DATA = Text("a folder, a table of paths and labels, a benchmark's name, digits or backdrops")
PAPER_VAL_SHOTS = 4
USUAL_VIEWS = 8
OBJECTIVES = ("h", "base", "new", "all")
S3 = "s3://"
EXPERIMENT_VARIABLE = "MLFLOW_EXPERIMENT_NAME"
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

    data: str | list[str] = _setting(
        DIGITS,
        Several(DATA),
        "The labelled images. With several data sets, a configuration is trained on each and scored by their mean.",
    )
    backbone: str = _setting(
        DEFAULT_BACKBONE,
        BACKBONE_NAME,
        "The frozen vision-language model. If you give a list, each trial chooses one of them.",
    )
    encoders: list[str] | None = _setting(
        None,
        Several(ENCODER_NAME, or_one=False),
        "Further frozen image encoders, whose features a head reads beside the backbone's.",
    )
    layout: str = _setting(
        "auto",
        OneOf(LAYOUTS),
        "What a data folder holds: a folder for each class, for each split or for each batch, or a table. With "
        "auto, pretune works it out.",
    )
    literal: bool = _setting(
        False,
        Flag(),
        "Take every name for a class as it is spelt, and every image for a photo. Otherwise names such as no_label "
        "and masks are left out.",
    )
    path_column: str | None = _setting(
        None,
        _COLUMN,
        "The column of a table that holds the images' paths. By default pretune works it out.",
        key="columns.path",
    )
    label_column: str | None = _setting(
        None,
        _COLUMN,
        "The column of a table that holds the labels. By default pretune works it out.",
        key="columns.label",
    )
    split_column: str | None = _setting(
        None,
        _COLUMN,
        "The column of a table that holds each image's split, or none to use no such column. By default "
        "pretune works it out.",
        key="columns.split",
    )
    group_column: str | None = _setting(
        None,
        _COLUMN,
        "The column of a table that says which images belong together, such as those of one patient or one video. "
        "A group is never divided between training and scoring.",
        key="columns.group",
    )
    group_level: int | None = _setting(
        None,
        Integer(1, 100),
        "Images in folders of the same name at this level form a group. The folders directly inside the data's are "
        "level 1, so in photos/cat/video1/7.jpg the videos are level 2.",
    )
    near_copies: bool = _setting(
        True,
        Flag(),
        "Find resized, mirrored and cropped copies, neighbouring frames and bursts, and keep each set in one group. "
        "Benchmarks keep their published splits.",
    )
    stratify: bool = _setting(
        True, Flag(), "Give each class its share of a classifier's test fifth. Otherwise each file's hash decides."
    )
    test_images: list[str] | None = _setting(
        None,
        Several(Text("an image's path from the data's folder"), or_one=False),
        "The images that a classifier is tested on in place of the fifth that pretune picks, if the data has any of "
        "them. The exported configuration of a later round has this, since that round's fifth depended on the earlier.",
    )
    base_classes: BaseClasses = _setting(
        "half", NameList(("half", "all")), "The classes that are trained on. The others are the new ones."
    )
    class_names: dict[str, str] | None = _setting(
        None, NameMap(), "The words that the model should read in place of the data's labels."
    )
    clean_text: bool = _setting(
        True, Flag(), "Clean text as the backbone's makers do before it is tokenised. Otherwise it is read as typed."
    )
    descriptions: str | None = _setting(
        None,
        Text("a YAML or JSON file's path"),
        "A file of your own sentences about each class, for the frozen model to read.",
    )
    unlabelled: str | None = _setting(
        None,
        Text("a folder's path"),
        "A folder of images without labels, at any depth, to learn from where validation shows a gain. Test images "
        "and their near-copies are left out of it.",
    )
    skip_broken: bool = _setting(
        False, Flag(), "Leave out images that cannot be read, rather than stop.", shapes_results=False
    )
    shots: Shots | list[Shots] = _setting(
        16, Several(_SHOTS), "The most training images to draw from each class. A list needs rows, or sampler: grid."
    )
    val_shots: Shots = _setting(16, _SHOTS, "The most validation images to draw from each class.")
    test_shots: Shots = _setting("all", _SHOTS, "The most test images to draw from each class.")
    seed: int = _setting(1, _SEED, "The random seed of the draw of images, of the sampler and of every trial.")
    seeds: list[int] | None = _setting(
        None,
        Several(_SEED, or_one=False),
        "Each row, or each cell of a grid, runs once for each of these seeds, on that seed's own draw of images.",
    )
    training_seed: int | None = _setting(
        None,
        _SEED,
        "The random seed with which pretune train trains, while seed still gives the draw of images. By default it "
        "is seed. An exported configuration has it, so as to repeat a trial.",
    )
    augment: str | None = _setting(
        None,
        OneOf(("reference", "mild", "light", "none")),
        "How training images are cropped and flipped. By default it is none for digits and backdrops, and otherwise "
        "any that the method names, or reference. With a list, each trial chooses one of them.",
    )
    views: int | Literal["all"] | None = _setting(
        None,
        Integer(1, 10_000, or_word="all"),
        "The number of augmented versions of each training image, which the epochs cycle through. With all, "
        f"each epoch has its own. By default it is any that the method names, or {USUAL_VIEWS}.",
    )
    resize: str = _setting(
        "backbone",
        OneOf(("backbone", "pad")),
        "How images are brought to the model's size: in the backbone's own way, or padded so that nothing is cut off.",
    )
    pixel_range: list[float] | Literal["each"] | None = _setting(
        None,
        Span(),
        "The values that stand for black and white in images of more than 8 bits. By default the training "
        "images decide. With each, every image has a range of its own.",
    )
    deep_colour: bool = _setting(
        True, Flag(), "Apply pixel_range to colour images too. Otherwise those of 16 bits keep their upper 8."
    )
    fourth_band: str = _setting(
        "auto",
        OneOf(("auto", "alpha", "ignore")),
        "Whether the fourth band of a colour image is transparency (alpha) or is left out. With auto it is left out of "
        "any image in which it is nowhere opaque, as infrared is, and out of all if most training images are so.",
    )
    quick_jpeg: bool = _setting(
        True,
        Flag(),
        "Decode a large JPEG at a half, a quarter or an eighth of its size, but at no less than 720 pixels a side. "
        "Benchmarks are always decoded in full.",
    )
    frames: int = _setting(
        DEFAULT_FRAMES, Integer(1, 1024), "The number of frames to take from each video, evenly spaced."
    )
    precision: str | None = _setting(
        None,
        OneOf(FLOATS),
        "The precision of the frozen model's matrix products. By default it is float32 on a CPU and mixed on a GPU, "
        "apart from image_precision.",
    )
    image_precision: str | None = _setting(
        None,
        OneOf((INT8, *FLOATS)),
        "The precision in which images get their frozen features. By default it is int8 on a processor that is faster "
        "in it, unless precision or protocol is set. Otherwise it is that of precision.",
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
    plugins: list[str] | None = _setting(
        None, FileList(), "Python files that define parts of your own. pretune runs them."
    )
    rows: dict[str, dict[str, Any]] | None = _setting(
        None,
        RowMap(),
        "The rows of a table, each run on every data set, seed and number of shots. In a row, data holds values for "
        "single data sets, and a list or a range makes it a search, for each data set if it has search: each.",
        shapes_results=False,
    )
    published: dict[str, dict[str, list[float | None]]] | None = _setting(
        None,
        FigureMap(),
        "Figures to print beside a table's own. A key is a row's name, or values such as 'method=coop shots=4'. Under "
        "it stand data sets, or average.",
        shapes_results=False,
    )
    reuse: list[str] | None = _setting(
        None,
        Several(Text("a search's folder"), or_one=False),
        "Other searches, whose runs are taken wherever they equal one that this search would train.",
        shapes_results=False,
    )
    trials: int = _setting(
        24,
        Integer(1, 1_000_000),
        "The number of trials to run, not counting the baselines. With rows, each one that is a search gets as many.",
        shapes_results=False,
    )
    time: float | None = _setting(
        None,
        Duration(),
        "Run trials until the search has taken about this long, over all its starts, whatever trials says.",
        shapes_results=False,
    )
    members: int = _setting(
        1,
        Integer(1, 100),
        "Above 1, the winner is an ensemble of up to this many trials: those of any portfolio, and then the best "
        "others that really differ.",
        shapes_results=False,
    )
    portfolio: list[dict[str, Value]] | None = _setting(
        None,
        Configurations(),
        "Configurations to run before any other trial, in order. They need not lie in the space, and what they leave "
        "out is as its fixed values or their method has it.",
        shapes_results=False,
    )
    enqueue: list[dict[str, Value]] | None = _setting(
        None,
        Configurations(),
        "Configurations to try first, once each. What they leave out is sampled.",
        shapes_results=False,
    )
    equal_budget: str | None = _setting(
        None,
        Text("the name of a parameter with a list of values"),
        "Give each value of this parameter the same number of trials, with a sampler and pruning of its own, "
        "and confirm the best trial of each.",
        shapes_results=False,
    )
    equal_time: float | None = _setting(
        None,
        Duration(),
        "Give each value of the equal_budget parameter this much training time, whatever trials says.",
        shapes_results=False,
    )
    objective: str = _setting(
        "h", OneOf(OBJECTIVES), "The validation score to maximise. Without new classes, it is the balanced accuracy."
    )
    max_gflops: float | None = _setting(
        None, Real(0, low_allowed=False), "Rule out whatever takes more GFLOPs than this to classify an image."
    )
    sampler: str = _setting(
        "tpe",
        OneOf(("tpe", "random", "grid")),
        "How trials are proposed: by learning from earlier trials (tpe), at random, or as a grid, which runs "
        "every configuration to its end.",
    )
    select_on: str = _setting(
        "val",
        OneOf((*VALIDATIONS,)),
        "What the winner is chosen on: validation images of all the classes (val), of the base classes (base), "
        "the same less a penalty for drifting from the frozen model (base_drift), or folds of the base classes "
        "(base_folds). A grid may choose no winner (none). With cross_validation, "
        "the search makes a calibrated classifier from all the images.",
    )
    protocol: str | None = _setting(
        None, OneOf(("paper",)), "Fix the settings that make results comparable with published ones."
    )
    confirm: bool = _setting(
        False,
        Flag(),
        "Run the best trials and the method's defaults again on fresh seeds. Setting confirm.top or "
        "confirm.seeds also turns this on.",
        shapes_results=False,
    )
    confirm_top: int = _setting(
        3,
        Integer(1, 100),
        "How many of the best trials are run again, unless equal_budget decides which.",
        key="confirm.top",
        shapes_results=False,
    )
    confirm_seeds: int = _setting(
        3,
        Integer(2, 100),
        "The number of fresh seeds on which each of the best trials is run again.",
        key="confirm.seeds",
        shapes_results=False,
    )
    average_seeds: bool = _setting(
        True,
        Flag(),
        "After a confirmation, also save and score the ensemble of the best configuration's reruns.",
        shapes_results=False,
    )
    distinct_leaders: bool = _setting(
        True, Flag(), "Confirm no trial that is nearly the same configuration as a better one."
    )
    end_early: bool = _setting(
        True,
        Flag(),
        "End a classifier's search once even a trial without any mistake would not beat its heads beyond noise.",
        shapes_results=False,
    )
    asha: bool = _setting(
        True, Flag(), "Stop weak trials early. Setting asha.first_rung or asha.reduction also turns this on."
    )
    first_rung: float = _setting(
        0.2, Real(0.01, below=1), "The share of its epochs after which a trial is first judged.", key="asha.first_rung"
    )
    reduction: float = _setting(
        2.0,
        Real(1.1, below=100),
        "Each time that trials are judged, about one in this many goes on.",
        key="asha.reduction",
    )
    cpu: float | None = _setting(
        None, Real(0.01), "The number of CPU cores for each worker.", key="resources.cpu", shapes_results=False
    )
    gpu: float | None = _setting(
        None,
        Real(0),
        "The share of a GPU for each worker, up to 1. By default it is from 0.25 to 1, so that every card is used "
        "and passes are full.",
        key="resources.gpu",
        shapes_results=False,
    )
    concurrency: int | None = _setting(
        None,
        Integer(1, 10_000),
        "The number of trials that run at once. By default as many run as fit, but tpe runs at most a quarter "
        "of the trials at once, or up to a third if GPUs would otherwise be idle.",
        shapes_results=False,
    )
    time_limit: float | None = _setting(
        None, Duration(), "No trial starts once the command has run this long.", shapes_results=False
    )
    experiment: str | None = _setting(
        None,
        Text("an experiment's name"),
        "The MLflow experiment on a tracking server. By default it is what MLFLOW_EXPERIMENT_NAME says when the search "
        "begins, or else pretune. The store in a search's own folder has only that one.",
        shapes_results=False,
    )
    storage: str | None = _setting(
        None, _STORAGE, "Where a copy of the results is kept, to resume from on any machine.", shapes_results=False
    )

    @classmethod
    def of_keys(cls, values: Mapping[str, Any]) -> Self:
        """Those that are left out have their defaults."""
        return cls(**{each.attribute: values[key] for key, each in SETTINGS.items() if key in values})

    def by_key(self) -> dict[str, Any]:
        return {key: getattr(self, each.attribute) for key, each in SETTINGS.items()}

    @property
    def sources(self) -> list[str]:
        return self.data if isinstance(self.data, list) else [self.data]

    @property
    def reading(self) -> Reading:
        listed = self.base_classes if isinstance(self.base_classes, list) else []
        named = frozenset([*(self.class_names or ()), *listed])
        columns = self.path_column, self.label_column, self.split_column, self.group_column
        return Reading(self.layout, *columns, named, self.literal)

    @property
    def grouping(self) -> Grouping:
        return Grouping(self.near_copies, self.stratify, self.group_level, self.group_column, self.literal)

    @property
    def pixels(self) -> PixelRules:
        return PixelRules(self.pixel_scale, self.deep_colour, self.fourth_band, self.quick_jpeg)

    @property
    def pixel_scale(self) -> PixelScale:
        return (self.pixel_range[0], self.pixel_range[1]) if isinstance(self.pixel_range, list) else self.pixel_range

    @property
    def seed_to_train_with(self) -> int:
        return self.seed if self.training_seed is None else self.training_seed

    @property
    def is_grid(self) -> bool:
        """Whether its trials are the cells of a table, which are all run to their end."""
        return self.sampler == "grid" or bool(self.rows)

    @property
    def is_timed(self) -> bool:
        """Whether a budget of time decides how many trials there are."""
        return bool(self.time or self.equal_time)

    @property
    def averages_reruns(self) -> bool:
        """Whether a confirmation ends with an ensemble. A classifier is one calibrated model."""
        return self.average_seeds and not self.validation.makes_classifier

    @property
    def runs_presets(self) -> bool:
        """Whether each method's preset is a baseline."""
        return not (self.is_grid or self.validation.makes_classifier)

    @property
    def can_grow(self) -> bool:
        """Whether it takes more seeds, shots and data sets. No cell's result depends on another's."""
        return self.is_grid and not self.validation.makes_classifier

    @property
    def chooses(self) -> bool:
        """Rows are all reported. Among several numbers of shots, the most would win, which says nothing."""
        return self.validation.chooses and not (self.rows or isinstance(self.shots, list))

    @property
    def validation(self) -> Validation:
        return VALIDATIONS[self.select_on]

    @property
    def precisions(self) -> Precisions:
        return Precisions(self.precision, self.image_precision)

    @property
    def leaves_precision_open(self) -> bool:
        """Whether images may be encoded in whichever is fastest."""
        return not (self.precision or self.image_precision or self.protocol)

    @property
    def may_use_gpu(self) -> bool:
        return self.device != "cpu" and self.gpu != 0

    def is_of_portfolio(self, params: Mapping[str, Any]) -> bool:
        return any(given.items() <= params.items() for given in self.portfolio or [])

    def lets_share(self, *, is_sampled: bool) -> bool:
        """Tell whether a run may train in one pass with others."""
        return {"auto": is_sampled, "all": True, "none": False}[self.share_passes]

    def trials_at_once(self, cards: int = 0) -> int:
        """TPE learns only from trials that have ended, and so holds most back. Idle GPUs may take up to a third."""
        given = min(len(self.portfolio or []) + len(self.enqueue or []), self.trials)
        held_back = max(1, self.trials // 4, min(cards, given + (self.trials - given) // 3))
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


SETTINGS = {
    each.metadata["key"] or each.name: Setting(each.name, getattr(Settings, each.name), *each.metadata["declared"])
    for each in fields(Settings)
}
"""By their keys in a search file, where `asha.reduction` is `reduction` inside the map `asha`."""

DEFAULTS = {key: setting.default for key, setting in SETTINGS.items()}


RETIRED = ("cuda_graphs", "resources.pack")
"""A file may still have these keys, which shaped no result."""

_SEARCH_ONLY = (
    "seeds rows published reuse trials enqueue equal_budget equal_time objective max_gflops sampler confirm "
    "distinct_leaders end_early asha time members average_seeds portfolio"
)


def is_search_only(key: str) -> bool:
    """Tell whether a setting means nothing to a single training."""
    return key.partition(".")[0] in _SEARCH_ONLY.split()
