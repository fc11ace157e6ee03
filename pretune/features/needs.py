"""What must be computed before training: what a part asks for, under each backbone and augmentation."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self


class Further(NamedTuple):
    """The unit features from one of the further encoders."""

    key: str


Form = str | int | Further
"""`features`, `frames`, `pixels` or `patches`; a number of layers, for the hidden state after them; or `Further`."""


@dataclass(frozen=True, kw_only=True)
class Needs:
    """The forms in which the images are wanted, and the frozen model's features of the class names."""

    features: bool = False
    patches: bool = False
    pixels: bool = False
    frames: bool = False
    hidden: tuple[int, ...] = ()
    """The frozen image tower's states after so many layers."""
    further: bool = False
    """The unit features from each of the search's further `encoders`, if it has any."""
    enters_towers: bool = False
    """Whether the part's `vectors` has `deep` or `vision` ones."""
    views: int = 0
    """How many views of each shot `fit` gets, if the search has so many."""
    templates: tuple[str, ...] = ()
    """For `frozen_text` in training. Each has {} for the class name, and their features are averaged."""
    template: str | None = None
    """For the frozen features of whichever names are scored, in training and after it."""

    def __post_init__(self) -> None:
        templates = [self.templates] if isinstance(self.templates, str) else self.templates
        for template in [*templates, *filter(None, [self.template])]:
            if "{}" not in template:
                raise ValueError(f"the template '{template}' has no {{}} for the class name")
        object.__setattr__(self, "templates", tuple(templates))

    @property
    def forms(self) -> list[Form]:
        return [*(name for name in ("features", "frames", "pixels", "patches") if getattr(self, name)), *self.hidden]

    @property
    def passes_image_tower(self) -> bool:
        """Whether a trial itself sends the images through it."""
        return self.pixels or bool(self.hidden)

    @property
    def has_large_forms(self) -> bool:
        return self.passes_image_tower or self.patches

    @classmethod
    def of_all(cls, needs: Collection[Self]) -> Self:
        """Return the forms that any of them wants, without the templates."""
        return cls(
            features=any(each.features for each in needs),
            patches=any(each.patches for each in needs),
            pixels=any(each.pixels for each in needs),
            frames=any(each.frames for each in needs),
            hidden=tuple(sorted({depth for each in needs for depth in each.hidden})),
            further=any(each.further for each in needs),
            views=max((each.views for each in needs), default=0),
        )


class Variant(NamedTuple):
    """A run's backbone and augmentation. Each is `None` unless the search varies it."""

    backbone: str | None = None
    augment: str | None = None

    @classmethod
    def of(cls, params: Mapping[str, Any]) -> Self:
        return cls(*map(params.get, VARIED))

    def as_params(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


VARIED = Variant._fields
UNVARIED = Variant()


def without_variant(params: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in params.items() if name not in VARIED}
