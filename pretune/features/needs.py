"""What a part can ask to have computed before training."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

Form = str | int
"""`features`, `frames`, `pixels` or `patches`; or a number of layers, for the hidden state after them."""


@dataclass(frozen=True, kw_only=True)
class Needs:
    """The forms in which the images are wanted, and the frozen model's features of the class names."""

    features: bool = False
    patches: bool = False
    pixels: bool = False
    frames: bool = False
    hidden: tuple[int, ...] = ()
    """The frozen image tower's states after so many layers."""
    encoders: tuple[str, ...] = ()
    """The keys of further frozen encoders, for their unit features."""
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
            encoders=tuple(sorted({key for each in needs for key in each.encoders})),
            views=max((each.views for each in needs), default=0),
        )
