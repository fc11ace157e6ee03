"""What a part's hooks receive and return."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, Self

from pretune.parts.core.lazy import Tensor, torch

if TYPE_CHECKING:
    from pretune.backbone.image_tower import ImageTower
    from pretune.backbone.text_tower import OwnVectors, TextTower
    from pretune.backbone.transformer import Changes, Transformer
    from pretune.features.images import Images


@dataclass(frozen=True)
class Towers:
    """The frozen backbone, by whose widths parts size themselves."""

    text: "TextTower"
    image: "ImageTower | None"
    """A trial has it only if some part needs pixels, hidden states or patch tokens."""
    frames: int = 1
    """How many of each video are encoded."""
    further_widths: Mapping[str, int] = field(default_factory=dict)
    """By key, those of the further encoders' features."""

    @property
    def text_width(self) -> int:
        """Of a context vector."""
        return self.text.width

    @property
    def feature_width(self) -> int:
        """Of an image's or a class's feature."""
        return self.text.feature_width

    @property
    def vision_width(self) -> int:
        """Of a patch token. It is zero without a plain Vision Transformer."""
        return self.image.blocks.width if self.image and self.image.blocks else 0

    def transformer(self, side: str) -> "Transformer":
        """Return the `image` or the `text` tower, as `Changes` know it."""
        if side == "text":
            return self.text
        assert self.image
        return self.image.transformer(self.text.compute)


@dataclass(frozen=True)
class Vectors:
    """What the towers receive. They depend on no image and no class, so a saved prompt holds them ready made."""

    context: Tensor
    """[context_length, text width]. Zero-shot's has no rows."""
    deep: Tensor | None = None
    """[depth - 1, context_length, text width]"""
    vision: Tensor | None = None
    """[depth, context_length, vision width]"""

    def by_name(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def detached(self) -> Self:
        return type(self)(**{name: tensor.detach() for name, tensor in self.by_name().items()})


class StepSchedule(Protocol):
    """The steps of one training. Epochs count from 1."""

    @property
    def steps(self) -> int:
        """In each epoch."""

    def passes(self, epoch: int) -> list[tuple[int, Tensor]]:
        """Draw the epoch's passes over the shots. Each is a view's number, and the shots' rows as [steps, batch]."""

    def rate(self, epoch: int, step: int) -> float:
        """Return the learning rate of an epoch's step, counted from 0."""


@dataclass(frozen=True)
class Batch:
    """Some images, as tensors on the device."""

    images: "Images"
    device: str

    @cached_property
    def features(self) -> Tensor:
        """The frozen tower's unit features: [images, feature width]."""
        if self.images.placed is not None:
            return self.images.placed
        if self.images.features is None:
            raise _not_asked_for("features")
        return torch.tensor(self.images.features, device=self.device)

    @cached_property
    def further(self) -> dict[str, Tensor]:
        """By key, the further encoders' unit features: [images, that encoder's width]."""
        return {key: torch.tensor(features, device=self.device) for key, features in self.images.further.items()}

    @cached_property
    def patches(self) -> Tensor:
        """The frozen tower's last tokens: [images, tokens, vision width]."""
        import numpy as np

        if self.images.patches is None:
            raise _not_asked_for("patches")
        return (
            torch.from_numpy(np.stack([*map(np.asarray, self.images.patches)]))
            .to(self.device, non_blocking=True)
            .float()
        )

    @cached_property
    def frames(self) -> Tensor:
        """The frozen tower's raw feature of each frame: [images, frames, feature width]. Stills may have only one."""
        if self.images.frames is None:
            raise _not_asked_for("frames")
        return torch.tensor(self.images.frames, device=self.device)


@dataclass(frozen=True)
class LabelledBatch(Batch):
    """The shots of one training step."""

    labels: Tensor
    class_sizes: Tensor
    """How many shots each class has in all."""


@dataclass(frozen=True)
class Output:
    """What the prompted towers make of a batch."""

    image: Tensor
    """Unit features: [images, feature width]."""
    text: Tensor
    """Unit features: [classes, feature width], or with a fusion [images, classes, feature width]."""
    logits: Tensor
    """[images, classes]"""
    scale: float
    """What turns a cosine into a logit."""
    trained: Tensor
    """For each class, its place among those that were trained on, or -1."""
    second_logits: Tensor | None = None
    """Those of the images' second features, if the image tower's changes give any."""
    kept: Tensor | None = None
    """The classes that this step encoded, unless it encoded all."""


@dataclass(frozen=True)
class CrossEntropy:
    """What goes into a step's cross-entropy."""

    logits: Tensor
    targets: Tensor
    """Labels, or rows of probabilities."""
    weight: float = 1


@dataclass(frozen=True)
class Replacements:
    """The steps of the forward pass that one of pretune's own parts may take over."""

    frozen_features: Callable[[Tensor, Tensor], Tensor] | None = None
    """Changes some classes' frozen text features, given their descriptions' unit ones, or zeros."""
    changes: "Callable[[str], Changes | None] | None" = None
    """Returns what differs inside the `image` or the `text` tower."""
    pool: Callable[[Tensor], Tensor] | None = None
    """Returns each video's feature from its frames' raw ones, in place of their mean."""
    class_vectors: "Callable[[dict[str, Tensor]], OwnVectors] | None" = None
    """Returns vectors of each class's own for one text layer, given `Scored.frozen_text`."""
    step_classes: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    """Returns the classes that a step with these images and labels encodes, and the features that the others keep."""
    lighter_weights: Callable[[int], Any] | None = None
    """Returns the part's `weights`, or what does the same in less time over so many steps of a linear optimiser."""

    @property
    def act_in_inference(self) -> bool:
        return bool(self.frozen_features or self.changes or self.pool or self.class_vectors)

    @property
    def are_in_a_pass(self) -> bool:
        """Whether any lies on a step's way through the towers."""
        return bool(self.changes or self.pool or self.class_vectors or self.step_classes)


@dataclass(frozen=True)
class Pool:
    """Some images' frozen unit features, without labels."""

    features: Tensor
    """[images, feature width]"""
    further: dict[str, Tensor]
    """As in `Batch`."""

    def __len__(self) -> int:
        return len(self.features)

    def take(self, rows: Any) -> Self:
        return type(self)(self.features[rows], {key: features[rows] for key, features in self.further.items()})

    def joined(self) -> Tensor:
        """Return all the encoders' features side by side."""
        return torch.cat([self.features, *self.further.values()], dim=1)

    @classmethod
    def of_all(cls, pools: Sequence[Self]) -> Self:
        further = {key: torch.cat([each.further[key] for each in pools]) for key in pools[0].further}
        return cls(torch.cat([each.features for each in pools]), further)


@dataclass(frozen=True)
class Shots:
    """All that was trained on, as the image side now sees it."""

    features: Tensor
    """Unit features: [views, shots, feature width]."""
    labels: Tensor
    class_sizes: Tensor
    scale: float
    frozen_text: dict[str, Tensor]
    """The base classes' raw features, by the `template` of some part's `needs`."""
    text: Tensor | None = None
    """Their unit features as the text side now has them, for a part that `follows_text`."""
    further: dict[str, Tensor] = field(default_factory=dict)
    """By key, the further encoders' unit features if the part needs them: [views, shots, width]."""
    plain: Pool | None = None
    """For a part that needs `unlabelled` images: the shots as the frozen encoders see them, over their views."""
    unlabelled: Pool | None = None
    """Those images."""

    @classmethod
    def frozen(cls, images: Pool, labels: Tensor, text: Tensor, scale: float) -> Self:
        """Return images as the frozen model sees them, beside the classes' unit features."""
        further = {key: features[None] for key, features in images.further.items()}
        return cls(images.features[None], labels, labels.bincount(minlength=len(text)), scale, {}, text, further)

    def rows(self) -> tuple[Tensor, Tensor]:
        """Return features and labels with each view of each shot as a row of its own."""
        return self.features.flatten(0, 1), self.labels.repeat(len(self.features))


@dataclass(frozen=True)
class Scored:
    """Some images' logits outside training, for any list of classes."""

    logits: Tensor
    image: Tensor
    scale: float
    trained: Tensor
    """These four are as in `Output`."""
    frozen_text: dict[str, Tensor]
    """The classes' raw features, by the `template` of some part's `needs`."""
    frozen_image: Tensor | None
    """The frozen tower's unit features, if some part needs `features`."""
    second_logits: Tensor | None = None
    further: dict[str, Tensor] = field(default_factory=dict)
    """As in `Batch`."""
    text: Tensor | None = None
    """The classes' unit features, unless each image has its own."""

    @classmethod
    def frozen(cls, images: Pool, text: Tensor, scale: float) -> Self:
        """Return the frozen model's logits for the unit features of all the trained classes."""
        logits, trained = scale * images.features @ text.T, torch.arange(len(text), device=text.device)
        return cls(logits, images.features, scale, trained, {}, images.features, further=images.further)

    def cut(self, images: Tensor, classes: slice) -> Self:
        return type(self)(
            self.logits[images, classes],
            self.image[images],
            self.scale,
            self.trained[classes],
            {template: text[classes] for template, text in self.frozen_text.items()},
            None if self.frozen_image is None else self.frozen_image[images],
            None if self.second_logits is None else self.second_logits[images, classes],
            {key: features[images] for key, features in self.further.items()},
            None if self.text is None else self.text[classes],
        )

    def redivided(self, among: Tensor, logits: Tensor) -> Tensor:
        """Return logits in which the classes of a mask keep their total probability, and divide it by other logits.

        So whatever changes the order within one kind of class cannot favour that kind as a whole. The other logits
        have a column for every class, so that no shape depends on the mask, which a GPU or an export would wait for.
        """
        total = self.logits.where(among, -math.inf).logsumexp(dim=1, keepdim=True)
        return (total + logits.where(among, -math.inf).log_softmax(dim=1)).where(among, self.logits)


def _not_asked_for(form: str) -> LookupError:
    return LookupError(f"A part reads batch.{form}, so its needs() must return Needs({form}=True)")
