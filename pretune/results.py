"""What a run comes to: its scores, its cost and its predictions. Importing this imports neither NumPy nor torch."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, fields, replace
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


# Scores have two decimals, so a tie-break under 0.01 can never overturn a difference in H.
_TIE_BREAK = 0.001


class Rounded(float):
    """A figure to two decimals. Means and tables start from its `exact` value, which is also what a record keeps."""

    exact: float

    def __new__(cls, value: float) -> Self:
        rounded = super().__new__(cls, round(exact(value), 2) + 0.0)  # which is never minus zero
        rounded.exact = exact(value)
        return rounded


def exact(value: float) -> float:
    return value.exact if isinstance(value, Rounded) else float(value)


class _KeptExactly:
    """Tells pydantic how to store a `Rounded`, once something else has imported it."""

    def __get_pydantic_core_schema__(self, _: object, handler: Any) -> object:
        from pydantic import AfterValidator, PlainSerializer

        return handler.generate_schema(Annotated[float, AfterValidator(Rounded), PlainSerializer(exact)])


Percent = Annotated[float, _KeptExactly()]


@dataclass(frozen=True)
class Provenance:
    """The conditions behind a result, which tell whether it compares with the papers'."""

    published_split: bool = False
    """Whether the data is a benchmark exactly as published. The splits must have the published sizes, and the split
    file its checksum (for Food101 and SUN397, its first image). No class may be renamed, the base classes must be the
    first half, all or none, and no image may be skipped or left out by `test_shots`.
    """
    published_backbone: bool = False
    """Whether the backbone is OpenAI's CLIP ViT-B/16 under one of its public names. A `local-dir:` copy is not
    recognised.
    """
    skipped_images: int = 0
    """The number of images that were left out because they could not be read."""
    select_on: str = "val"
    """What any choice among runs was made on."""
    protocol: str | None = None
    """The setting `protocol`, if it was set."""
    departures: list[str] = field(default_factory=list)
    """The settings that depart from that protocol."""
    device: str | None = None
    """This is `cpu` or `cuda`, or `null` if it is not known."""
    precision: str | None = None
    """The precision of the frozen text tower's matrix products, and of whatever trains."""
    image_precision: str | None = None
    """The precision in which the images were encoded."""
    revisions: dict[str, str] = field(default_factory=dict)
    """By a model's name, the commit of the hub that its weights came from."""
    taken_from: list[str] = field(default_factory=list)
    """If the result was taken from equal runs and not trained again: their searches' names and ids, and those runs."""
    unlabelled_images: int = 0
    """The number of unlabelled images that it could learn from. A run's `unlabelled_weight` says how far it did."""
    chosen_images: int = 0
    """How many of its images the model of `pretune label` asked for. Those are no fair sample."""

    @classmethod
    def of_all(cls, parts: Sequence[Self]) -> Self:
        """Return what holds for a mean over several data sets."""
        return replace(
            parts[0],
            published_split=all(part.published_split for part in parts),
            skipped_images=sum(part.skipped_images for part in parts),
            chosen_images=max(part.chosen_images for part in parts),
            unlabelled_images=max(part.unlabelled_images for part in parts),
            taken_from=[*dict.fromkeys(origin for part in parts for origin in part.taken_from)],
        )

    def remarks(self) -> list[str]:
        marks = {"split": self.published_split, "backbone": self.published_backbone}
        remarks = [f"Broken images left out: {self.skipped_images}."] if self.skipped_images else []
        if self.chosen_images:
            remarks.append(
                f"The labelling page chose {self.chosen_images:,} of the images, mostly for being hard, "
                "so scores that include them are probably too low."
            )
        if self.unlabelled_images:
            remarks.append(f"Runs could also learn from {self.unlabelled_images:,} unlabelled images.")
        if other := [name for name, published in marks.items() if not published]:
            remarks.append(f"Not the published {' or '.join(other)}, so these figures do not compare with the papers'.")
        if self.departures:
            remarks.append(f"These depart from the {self.protocol} protocol: {', '.join(self.departures)}.")
        return remarks


@dataclass(frozen=True)
class Score:
    """Accuracies in percent. Each is `null`, or in Python `None`, where there is no image to score."""

    base: Percent | None = None
    """The accuracy on the base classes' images, among the base names."""
    new: Percent | None = None
    """The accuracy on the new classes' images, among the new names."""
    h: Percent | None = None
    """The harmonic mean of those two: 2 Base New / (Base + New)."""
    all: Percent | None = None
    """The accuracy on all the images, with all the names competing, if that was scored."""


@dataclass(frozen=True)
class Balanced:
    """Balanced accuracies in percent, for a run with no new classes."""

    val: Percent
    """The mean of the classes' recalls on the validation images."""
    test: Percent | None
    """The mean of the classes' recalls on the test images, if there are any."""


@dataclass(frozen=True)
class HalfResult:
    """How one half's images fared among that half's names."""

    accuracy: float
    confidence: float
    """The mean probability given to the right class."""
    balanced: float
    """The mean of the classes' recalls, over those that have images."""
    predicted: list[int] = field(default_factory=list)


def harmonic_mean(a: float, b: float) -> float:
    return 2 * a * b / (a + b) if a + b else 0.0


def score(base: HalfResult | None, new: HalfResult | None, among_all: float | None = None) -> Score:
    h = harmonic_mean(base.accuracy, new.accuracy) if base and new else None
    accuracies = (base.accuracy if base else None, new.accuracy if new else None, h, among_all)
    return Score(*(None if accuracy is None else Rounded(accuracy) for accuracy in accuracies))


def mean_accuracy(accuracies: Sequence[float | None]) -> float | None:
    """Return `None` if any is missing, since a mean of the others would compare with nothing."""
    present = [accuracy for accuracy in accuracies if accuracy is not None]
    return Rounded(fmean(map(exact, present))) if present and len(present) == len(accuracies) else None


def mean_score(scores: Sequence[Score]) -> Score:
    """H is the mean of the Hs, and not the H of the means."""
    return Score(*(mean_accuracy(column) for column in zip(*map(astuple, scores), strict=True)))


def objective(base: HalfResult, new: HalfResult | None) -> float:
    """Return H, or without a new half the balanced accuracy. Rounding to two decimals gives that figure back."""
    if new is None:
        return tie_broken(base.balanced, base.confidence)
    return tie_broken(harmonic_mean(base.accuracy, new.accuracy), harmonic_mean(base.confidence, new.confidence))


def tie_broken(accuracy: float, confidence: float) -> float:
    """A few validation images tie often, and ASHA lets ties through."""
    return round(accuracy, 2) + _TIE_BREAK * confidence


def without_tie_break(objective: float, val: Score | None, balanced: float | None) -> float:
    """Return the very score that it stands for, where that is known, so that the two are rounded alike."""
    rounded = round(objective, 2)
    scores = (val.h, balanced, val.base, val.new, val.all) if val else ()
    return next((each for each in scores if each == rounded), rounded)


PROMPT_FILE = "prompt.safetensors"


Failure = Literal["diverged", "too_costly", "broke_off"]
"""Why a run has no result."""


class DivergedError(ArithmeticError):
    """Training produced a number that is not finite."""


@dataclass(frozen=True)
class EpochScore:
    """The state after an epoch. Zero-shot has one point, at epoch 0."""

    epoch: int
    loss: float | None
    val: Score | None = None
    objective: float | None = None
    balanced: Percent | None = None
    """Of the base classes' validation images. An objective is rounded, so that it can have a tie-break."""


@dataclass(frozen=True)
class Cost:
    """What it takes to classify one more image among all the classes.

    That is the image tower, and any pass through the text tower for that image. A video counts as one frame.
    """

    flops: int = 0
    """The floating-point operations in matrix products and convolutions. A multiply-add counts as two."""
    milliseconds: float = 0.0
    """One measurement on a batch of one, beside whatever else was running. In a search, the unprompted image tower is
    timed only once, on all the cores of the search's own process. So compare methods by `flops`.
    """


@dataclass(frozen=True)
class CurvePoint:
    """The cross-validated balanced accuracy of a fit to so many images."""

    images: int
    balanced: float


@dataclass(frozen=True)
class Result:
    """A run's scores and costs on one data set when it ended, or their means over several."""

    val: Score
    test: Score
    objective: float
    trainable_parameters: int
    views: int
    """How many views of each shot were seen. Fewer than the epochs approximates a fresh view every epoch."""
    balanced: Balanced | None
    provenance: Provenance
    cost: Cost | None = None
    chosen: dict[str, float] = field(default_factory=dict)
    """What the parameters that were `auto` came to. A mean over data sets has none."""
    fitted_images: int | None = None
    """After cross-validation, how many the prompt was fitted to."""
    learning_curve: list[CurvePoint] = field(default_factory=list)
    made_with: dict[str, str] = field(default_factory=dict)
    """The versions of pretune and of the libraries that it computes with."""

    @property
    def validated(self) -> float:
        """The objective without its tie-break."""
        return without_tie_break(self.objective, self.val, self.balanced.val if self.balanced else None)

    def on_test(self, metric: str) -> float | None:
        """Return a metric's value on the test images. Without new classes, every metric is the balanced accuracy."""
        return self.balanced.test if self.balanced else getattr(self.test, metric)


@dataclass(frozen=True)
class Predictions:
    """The classes that one run gave some images, as places among all the classes."""

    predicted: "NDArray[np.int64]"
    """Each among the classes of its image's half."""
    among_all: "NDArray[np.int64] | None" = None
    confidence: "NDArray[np.float32] | None" = None
    """After cross-validation, the calibrated probability of each."""
    of_label: "NDArray[np.float32] | None" = None
    """After cross-validation, that of the label which the data gives each image."""

    def take(self, places: Sequence[int]) -> Self:
        taken: dict[str, Any] = {name: each[[*places]] for name, each in vars(self).items() if each is not None}
        return type(self)(**taken)


@dataclass(frozen=True, kw_only=True)
class FullResult(Result):
    """A result as training leaves it, with what a folder keeps in files of their own."""

    prompt: bytes | None = None
    tested: Predictions | None = None
    """Of the test images, if there are any. They are among all the classes too if that is the objective."""
    held_out: Predictions | None = None
    """After cross-validation, of the shots and then the test images, each by a model that never saw it."""

    @property
    def summary(self) -> Result:
        return Result(**{each.name: getattr(self, each.name) for each in fields(Result)})


def mean_epoch_score(points: Sequence[EpochScore]) -> EpochScore:
    losses = [point.loss for point in points if point.loss is not None]
    scores = [point.val for point in points if point.val]
    objectives = [point.objective for point in points if point.objective is not None]
    return EpochScore(
        max(point.epoch for point in points),
        fmean(losses) if losses else None,
        mean_score(scores) if scores else None,
        fmean(objectives) if objectives else None,
        mean_accuracy([point.balanced for point in points if point.val]),
    )


def mean_result(results: Sequence[Result]) -> Result:
    """Sum up one configuration's outcomes on several data sets."""
    balanced = [each.balanced for each in results if each.balanced]
    costs = [each.cost for each in results if each.cost]
    return replace(
        results[0],
        val=mean_score([each.val for each in results]),
        test=mean_score([each.test for each in results]),
        objective=fmean(each.objective for each in results),
        views=max(each.views for each in results),
        balanced=Balanced(
            Rounded(fmean(exact(each.val) for each in balanced)), mean_accuracy([each.test for each in balanced])
        )
        if balanced
        else None,
        chosen=results[0].chosen if len(results) == 1 else {},
        fitted_images=results[0].fitted_images if len(results) == 1 else None,
        learning_curve=results[0].learning_curve if len(results) == 1 else [],
        provenance=Provenance.of_all([each.provenance for each in results]),
        cost=Cost(round(fmean(each.flops for each in costs)), round(fmean(each.milliseconds for each in costs), 2))
        if costs
        else None,
    )
