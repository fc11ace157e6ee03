"""The one interface through which an idea acts."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from pretune.backbone.tokenizer import Ids, Tokenizer
from pretune.errors import InputError
from pretune.features.needs import Needs
from pretune.parts.core.arguments import (
    Batch,
    CrossEntropy,
    LabelledBatch,
    Output,
    Replacements,
    Scored,
    Shots,
    StepSchedule,
    Towers,
    Vectors,
)
from pretune.parts.core.lazy import Tensor, torch
from pretune.parts.core.parameter import AUTO, METHOD_KEYS, TRAINED, Condition, Parameter, Params

if TYPE_CHECKING:
    from pretune.backbone.transformer import Changes


class Part:
    """One idea. Its hooks stand here in the order in which they are called, and each defaults to changing nothing.

    A part of a `family` is on when the parameter of that name has the part's `name` as its value. Any other is on
    when the parameter of its own name is true or non-zero or, if there is no such parameter, wherever it can be.
    """

    name: ClassVar[str]
    """A class without one is only a base for others."""
    family: ClassVar[str | None] = None
    preset: ClassVar[Params]
    """In the family `method`: the defaults that it gives to other parameters, if any."""
    order: ClassVar[int] = 100
    """Lower ones act first, and draw their first weights first."""
    requires: ClassVar[Condition] = TRAINED
    """Where it can be on."""
    parameters: ClassVar[dict[str, Parameter]] = {}
    also_reads: ClassVar[tuple[str, ...]] = ()
    """Other parts' parameters on which its `check` or its `needs` depend."""
    fewest_rows: ClassVar[int] = 0
    """Some class must have so many shots, with each view counted."""
    fits: ClassVar[tuple[str, ...]] = ()
    """The names of the tensors that `fit` returns."""
    learns: ClassVar[tuple[str, ...]] = ()
    """Those of them that come from gradient steps, and so count as trained."""
    merges: ClassVar[bool] = False
    """Whether it changes only the towers' weights, which so fit into a checkpoint of the backbone."""
    follows_text: ClassVar[bool] = False
    """Whether `fit` reads the learned text, and so must be repeated whenever that changes."""

    weights: Any = None
    """What `build` returned."""
    fitted: dict[str, Tensor]
    """What `fit` returned."""
    frozen_text: Tensor
    """For `loss` and `gradients`: the base classes' unit features under the templates of `needs`."""

    def __init_subclass__(cls) -> None:
        declared = {name: value for name, value in vars(cls).items() if isinstance(value, Parameter)}
        cls.parameters = cls.parameters | declared

    def __init__(self, params: Params) -> None:
        self.params = params
        self.state: dict[str, Any] = {}
        """Tensors and numbers, other than weights, that a checkpoint must keep."""
        free = {name: each for name, each in self.parameters.items() if each.tries and params.get(name) == AUTO}
        self.chosen: dict[str, float] = {name: each.tries[0] for name, each in free.items()}
        """What its parameters that are `auto` stand at."""

    @classmethod
    def key(cls) -> str:
        """Return the name of the parameter that switches it on, which is also the prefix of its tensors."""
        return cls.family or cls.name

    @classmethod
    def is_on(cls, params: Params) -> bool:
        if cls.family:
            return params.get(cls.family) == cls.name
        return bool(params.get(cls.name)) if cls.name in cls.parameters else cls.requires.holds(params)

    def check(self, towers: Towers) -> list[str]:
        """Return the reasons why this backbone cannot run it."""
        return []

    def needs(self) -> Needs:
        """Say what must be computed before training. A fusion gets the features unless it says otherwise."""
        return Needs(features=type(self).fuse is not Part.fuse)

    def build(self, towers: Towers, classes: list[str]) -> Any:
        """Return what to train on these classes: a `torch.nn.Module`, a `torch.nn.Parameter`, or nothing."""

    def rate_factor(self, weight_name: str) -> float:
        """Return at how many times the learning rate one of its weights trains."""
        return 1

    def vectors(self, vectors: Vectors) -> Vectors:
        """Change what the towers receive. A saved prompt holds the result, and needs this part no more."""
        return vectors

    def replacements(self) -> Replacements:
        """Return the steps of the forward pass that it takes over."""
        return Replacements()

    def adapt_image(self, features: Tensor) -> Tensor:
        """Return other features for the images' unit ones: [images, feature width]. They get unit length again."""
        return features

    def fuse(self, context: Tensor, batch: Batch) -> Tensor:
        """Return a context for each image: [images, context_length, text width]."""
        return context

    def logits(self, output: Output) -> Tensor:
        """Return other logits, for whichever classes the output has."""
        return output.logits

    def cross_entropy(self, inputs: CrossEntropy, batch: LabelledBatch) -> CrossEntropy:
        """Change what the cross-entropy compares, or its weight in the loss."""
        return inputs

    def loss(self, output: Output, batch: LabelledBatch) -> Tensor | float:
        """Return a term to add to the cross-entropy."""
        return 0.0

    def gradients(
        self, output: Output, batch: Batch, weights: list[Tensor], gradients_of: Callable[[Tensor], Sequence[Tensor]]
    ) -> None:
        """Change the weights' `grad` before the step. `gradients_of` differentiates another loss, on the same scale."""

    def after_epoch(self, epoch: int, weights: list[Tensor]) -> None:
        """Act on all the trained weights, before they are validated."""

    def fit(self, shots: Shots) -> dict[str, Tensor]:
        """Return what follows from the shots without any training step. The prompt file keeps it."""
        return {}

    def scores(self, scored: Scored) -> Tensor:
        """Return other logits in validation, testing and prediction, but not in training."""
        return scored.logits


class SentencePart(Part):
    """Exactly one of these is on."""

    def sentences(self, classes: Sequence[str], tokenizer: Tokenizer) -> list[Ids]:
        """Return what the text tower reads for each class."""
        raise NotImplementedError


class OptimizerPart(Part):
    """Exactly one of these is on in a method with epochs."""

    is_linear: ClassVar[bool] = False
    """Whether its steps are linear in the weights and their gradients."""

    def optimizer_for(self, weights: list[Tensor]) -> "torch.optim.Optimizer":
        raise NotImplementedError


class SchedulePart(Part):
    """Exactly one of these is on in a method with epochs."""

    def schedule(self, labels: Tensor, paced_as: int) -> StepSchedule:
        """Return how these shots are trained on, in epochs as long as for so many."""
        raise NotImplementedError


_Sole = TypeVar("_Sole", SentencePart, OptimizerPart, SchedulePart)


def variant_of(part: type[Part], params: Params) -> tuple[object, ...]:
    """Return all of a configuration that this part's checks and needs depend on."""
    names = [*METHOD_KEYS, *part.parameters, *part.also_reads]
    return part, part.is_on(params), *map(params.get, names)


class Parts(tuple[Part, ...]):
    """The parts that are on in one configuration, in the order in which they act."""

    def having(self, *hooks: Callable[..., object]) -> Self:
        """Return those that override any of these hooks."""
        return type(self)(part for part in self if any(getattr(type(part), hook.__name__) != hook for hook in hooks))

    def the(self, kind: type[_Sole]) -> _Sole:
        [part] = [part for part in self if isinstance(part, kind)]
        return part

    @cached_property
    def replacements(self) -> Replacements:
        """Those of all the parts. No step can be taken over twice."""
        steps: dict[str, Any] = {}
        for part in self.having(Part.replacements):
            own = {name: step for name, step in vars(part.replacements()).items() if step}
            if twice := own.keys() & steps.keys():
                raise InputError(f"'{part.name}' and another part both replace {min(twice)}. Use only one of them.")
            steps |= own
        return Replacements(**steps)

    def for_inference(self) -> Self:
        """Return those that see images or classes, and so cannot be folded into a prompt's vectors."""
        hooked = self.having(Part.adapt_image, Part.fuse, Part.logits, Part.scores)
        return type(self)(part for part in self if part in hooked or part.replacements().act_in_inference)

    def changes(self, side: str) -> "Changes | None":
        return self.replacements.changes(side) if self.replacements.changes else None

    def chosen(self) -> dict[str, float]:
        return {name: value for part in self for name, value in part.chosen.items()}

    def names(self) -> dict[str, str]:
        return {part.key(): part.name for part in self}

    def needs(self) -> set[Needs]:
        """Return what they need in training. Images that no part sends through the tower are known by features."""
        needs = {part.needs() for part in self}
        return needs | {Needs(features=not Needs.of_all(needs).passes_image_tower)}

    def sentences(self, classes: Sequence[str], tokenizer: Tokenizer) -> list[Ids]:
        return self.the(SentencePart).sentences(classes, tokenizer)
