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
    unlabelled: bool = False
    """Whether `fit` gets the search's `unlabelled` images. It is then called only once."""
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
            unlabelled=any(each.unlabelled for each in needs),
            views=max((each.views for each in needs), default=0),
        )


class Variant(NamedTuple):
    """How a run's images are encoded. Each is `None` unless the search varies it, or the run's preset names it."""

    backbone: str | None = None
    augment: str | None = None
    views: int | None = None
    is_late: bool = False
    """Whether it serves the runs that tune the image tower, in a search that encodes for them only if they come."""

    @classmethod
    def of(cls, params: Mapping[str, Any], *, is_late: bool = False) -> Self:
        return cls(params.get("backbone"), params.get("augment"), params.get("views"), is_late)

    def as_params(self) -> dict[str, Any]:
        return {name: value for name in OF_IMAGES if (value := getattr(self, name)) is not None}


VARIED = ("backbone", "augment")
"""The settings that may be a list, of which each trial then takes one."""
OF_IMAGES = (*VARIED, "views")
"""Those that a run may have among its parameters."""
UNVARIED = Variant()


def without_variant(params: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in params.items() if name not in OF_IMAGES}
