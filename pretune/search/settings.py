"""The settings: everything in a search file that is the same for all its trials."""

from dataclasses import dataclass, field, fields
from typing import Any

from pretune.backbone.names import BACKBONE_NAME, DEFAULT_BACKBONE
from pretune.data.classes import BaseClasses
from pretune.data.draw import Shots
from pretune.data.files import DEFAULT_FRAMES
from pretune.data.sources import DIGITS
from pretune.options import Duration, FileList, Flag, Integer, Kind, NameList, NameMap, OneOf, Real, Text, Value


@dataclass(frozen=True)
class Setting:
    attribute: str
    default: Value | None
    kind: Kind
    help: str
    shapes_results: bool
    """If so, a search cannot be resumed with another value."""


def _setting(default: Value | None, kind: Kind, help: str, *, key: str = "", shapes_results: bool = True) -> Any:
    return field(default=default, metadata={"key": key, "declared": (kind, help, shapes_results)})


_SHOTS = Integer(1, 1_000_000, or_word="all")


@dataclass(frozen=True)
class Settings:
    data: str = _setting(
        DIGITS, Text("a folder, a table of paths and labels, a benchmark's name, or digits"), "The images."
    )
    backbone: str = _setting(DEFAULT_BACKBONE, BACKBONE_NAME, "The frozen model.")
    base_classes: BaseClasses = _setting(
        "half", NameList(("half", "all")), "The classes that are trained on. The others are the new ones."
    )
    class_names: dict[str, str] | None = _setting(None, NameMap(), "Words for the model in place of the data's labels.")
    skip_broken: bool = _setting(
        False, Flag(), "Leave out images that cannot be read, rather than stop.", shapes_results=False
    )
    shots: Shots = _setting(16, _SHOTS, "Training images a class, at most.")
    val_shots: Shots = _setting(16, _SHOTS, "Validation images a class, at most.")
    test_shots: Shots = _setting("all", _SHOTS, "Test images a class, at most.")
    seed: int = _setting(1, Integer(0, 2**32 - 1), "Seeds the draw of shots, the sampler and every trial.")
    augment: str | None = _setting(
        None, OneOf(("reference", "light", "none")), "For training images. Unset, it is reference, or none for digits."
    )
    views: int = _setting(8, Integer(1, 10_000), "Augmented views of each shot, which the epochs cycle through.")
    resize: str = _setting(
        "backbone", OneOf(("backbone", "pad")), "Fit images the backbone's own way, or pad them and cut nothing off."
    )
    frames: int = _setting(DEFAULT_FRAMES, Integer(1, 1024), "Frames of each video, evenly spaced.")
    plugins: list[str] | None = _setting(None, FileList(), "Files that register encoders of your own. They are run.")
    trials: int = _setting(24, Integer(1, 1_000_000), "Trials to run, baselines aside.", shapes_results=False)
    sampler: str = _setting("tpe", OneOf(("tpe", "random")), "How Optuna proposes trials.")
    asha: bool = _setting(True, Flag(), "Stop weak trials early. A map of the next two keys also turns it on.")
    first_rung: float = _setting(
        0.33, Real(0.01, below=1), "The share of its epochs after which a trial is first judged.", key="asha.first_rung"
    )
    reduction: float = _setting(
        2.0, Real(1.1, below=100), "About one trial in this many passes a rung.", key="asha.reduction"
    )
    cpu: float | None = _setting(None, Real(0.01), "Cores a trial.", key="resources.cpu", shapes_results=False)
    gpu: float | None = _setting(
        None,
        Real(0),
        "The share of a GPU a trial, up to 1. Unset, it is 0.25 if there is one.",
        key="resources.gpu",
        shapes_results=False,
    )
    concurrency: int | None = _setting(
        None,
        Integer(1, 10_000),
        "Trials at once. Unset, as many as fit, up to a quarter of the trials.",
        shapes_results=False,
    )
    time_limit: float | None = _setting(
        None, Duration(), "No trial starts once the command has run this long.", shapes_results=False
    )


SETTINGS = {
    each.metadata["key"] or each.name: Setting(each.name, getattr(Settings, each.name), *each.metadata["declared"])
    for each in fields(Settings)
}
"""By their keys in a search file, where `asha.reduction` is `reduction` inside the map `asha`."""

DEFAULTS = {key: setting.default for key, setting in SETTINGS.items()}
