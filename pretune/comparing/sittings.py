"""One side's test on one data set."""

from abc import ABC, abstractmethod
from collections.abc import Set
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pretune.comparing.contender import Contender
from pretune.errors import InputError
from pretune.runs.records import Listing, Record


@dataclass(frozen=True)
class Answers:
    """Whether one run got each of some images right."""

    in_half: NDArray[np.bool_]
    among_all: NDArray[np.bool_] | None


class Sitting(ABC):
    """The images that a side can be judged on, which are known before its answers are."""

    def __init__(self, name: str, listing: Listing, backbone: str, select_on: str, seen: Set[str]) -> None:
        """`backbone` is a fingerprint, and `seen` names the images that it is known to have trained or validated on."""
        self.name, self.listing, self.backbone, self.select_on, self.seen = name, listing, backbone, select_on, seen

    @abstractmethod
    def answers(self, places: list[int]) -> list[Answers]:
        """Return each run's, on the images at these places of the listing."""


class StoredSitting(Sitting):
    """The test that a search gave its runs. It needs no model and no image."""

    def __init__(self, side: Contender, dataset: str) -> None:
        assert side.search
        self.search, self.dataset, self._runs = side.search, dataset, side.runs
        listing, manifest = self.search.listings[dataset], self.search.manifest
        backbone = manifest.backbones.get(side.runs[0].params.get("backbone", ""), manifest.backbone_fingerprint)
        super().__init__(side.name, listing, backbone, self.search.settings.select_on, {*listing.pool})

    def answers(self, places: list[int]) -> list[Answers]:
        found = []
        for run in self._runs:
            in_half, among_all = (self._are_right(run, places, among_all=each) for each in (False, True))
            assert in_half is not None
            found.append(Answers(in_half, among_all))
        return found

    def _are_right(self, run: Record, places: list[int], *, among_all: bool) -> NDArray[np.bool_] | None:
        folder, labels = self.search.folder, np.array(self.listing.labels)
        predicted = folder.predictions(run, self.dataset, among_all=among_all)
        if predicted is None:
            return None
        if predicted.shape != labels.shape:
            raise InputError(
                f"The predictions in {folder.folder_of(run, self.dataset)} are not those of the search's "
                f"{len(labels):,} test images. Restore them, or score the prompts again with --data."
            )
        return np.asarray(predicted == labels)[places]
