"""The settings that a search may vary though they change the features, which each variant therefore has of its own."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self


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
