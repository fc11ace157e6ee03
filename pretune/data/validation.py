"""What a search's choices are made on. Each value of `select_on` is a class here, and nothing else branches on it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Literal

from pretune.errors import some

if TYPE_CHECKING:
    from pretune.data.selection import Selection


class Validation:
    """A rule for choosing among runs. As it stands, this one scores them on validation images of all the classes."""

    name: ClassVar[str] = "val"
    statement: ClassVar[str] = "Chosen on validation images of all the classes"
    """How results say so."""
    folds: ClassVar[Literal["classes", "images"] | None] = None
    """What is held out in turn, if anything."""
    has_new_scores: ClassVar[bool] = True
    """Whether its scores have a New and an H, where there are new classes."""
    is_blind_to_new: ClassVar[bool] = False
    """Whether the real new classes have no say in any choice, as the papers' protocol demands."""
    chooses: ClassVar[bool] = True
    drift_penalty: ClassVar[float] = 0
    """Where there are new classes, a run's score loses so many times its drift from the frozen model."""

    @property
    def makes_classifier(self) -> bool:
        """Folds of the images leave none for validation alone, and calibrate a model that is fitted to them all."""
        return self.folds == "images"

    @property
    def needs_refit(self) -> bool:
        """A trial on folds of the classes has learned only some of them."""
        return self.folds == "classes"

    def seen(self, selection: "Selection") -> "Selection":
        """Return the images that runs may be given."""
        return selection

    def errors(self, selection: "Selection") -> Iterator[str]:
        """Say what some data, which has shots, lacks for this rule."""
        classes, validated = selection.classes, selection.counts("val")
        if not classes.new and not validated:
            yield "The data has no validation images. Add some, or give each class two images at least."
        elif classes.new and len({label < classes.base_count for label in validated}) < 2:
            yield "Validation H needs images of both a base and a new class. Add validation images of each class."


class OnBaseClasses(Validation):
    """It cannot see what a prompt does to new classes."""

    name = "base"
    statement = "Chosen on validation images of the base classes, without any new class"
    has_new_scores = False
    is_blind_to_new = True

    def seen(self, selection: "Selection") -> "Selection":
        base_count = selection.classes.base_count
        return replace(selection, val=[picture for picture in selection.val if picture.example.label < base_count])

    def errors(self, selection: "Selection") -> Iterator[str]:
        if not selection.classes.new:
            yield from super().errors(selection)
        elif not self.seen(selection).val:
            yield f"select_on: {self.name} needs validation images of the base classes. Add some."


class OnBaseAndDrift(OnBaseClasses):
    """A prompt that moves the base classes' text features far from the frozen ones has mostly spoilt the new ones'."""

    name = "base_drift"
    statement = "Chosen on validation images of the base classes, less a penalty for drifting from the frozen model"
    drift_penalty = 100


class OnClassFolds(Validation):
    """Each half of the base classes stands in once for the new ones."""

    name = "base_folds"
    statement = "Chosen on folds of the base classes, without any new class"
    folds = "classes"
    is_blind_to_new = True

    def errors(self, selection: "Selection") -> Iterator[str]:
        """Each of the two folds trains on two classes at least, and holds out as many."""
        base, trained, validated = selection.classes.base, selection.counts("train"), selection.counts("val")
        remedy = "Use select_on: val, or in a grid select_on: none."
        if not selection.classes.new:
            yield f"select_on: base_folds stands in for new classes, and there are none. {remedy}"
        elif len(base) < 4:
            yield f"select_on: base_folds needs 4 base classes at least, and there are {len(base)}. {remedy}"
        elif lacking := [name for label, name in enumerate(base) if not (trained[label] and validated[label])]:
            needs = "a training and a validation image of each base class"
            yield f"select_on: base_folds needs {needs}. Add some of {some(lacking)}."


class OnImageFolds(Validation):
    """Each shot is validated on once, by a model that never saw its group."""

    name = "cross_validation"
    statement = "Chosen by cross-validation, in which no test image had a say"
    folds = "images"

    def errors(self, selection: "Selection") -> Iterator[str]:
        if selection.groups_of_shots < 2:
            yield "Cross-validation needs two images that are not near-copies, besides the test images. Add some."


class NoChoice(Validation):
    """Runs are scored on validation images, and none is preferred for it."""

    name = "none"
    statement = "Nothing was chosen"
    is_blind_to_new = True
    chooses = False


def _with_subclasses(kind: type[Validation]) -> list[type[Validation]]:
    return [kind, *(each for subclass in kind.__subclasses__() for each in _with_subclasses(subclass))]


VALIDATIONS = {kind.name: kind() for kind in _with_subclasses(Validation)}
"""By the value of `select_on`."""
