"""What a part can ask to have computed before training."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True, kw_only=True)
class Needs:
    """The forms in which the images are wanted, and the frozen model's features of the class names."""

    features: bool = False
    patches: bool = False
    pixels: bool = False
    templates: tuple[str, ...] = ()
    """Each has {} for the class name. Their features are averaged."""

    def __post_init__(self) -> None:
        templates = [self.templates] if isinstance(self.templates, str) else self.templates
        for template in templates:
            if "{}" not in template:
                raise ValueError(f"the template '{template}' has no {{}} for the class name")
        object.__setattr__(self, "templates", tuple(templates))

    @classmethod
    def of_all(cls, needs: Collection[Self]) -> Self:
        """Return the forms that any of them wants, without the templates."""
        return cls(
            features=any(each.features for each in needs),
            patches=any(each.patches for each in needs),
            pixels=any(each.pixels for each in needs),
        )
