"""One side's test on one data set."""

from abc import ABC, abstractmethod
from collections.abc import Set

from pretune.comparing.contender import ComparedModel
from pretune.data.listing import Listing
from pretune.errors import InputError
from pretune.results import Predictions


class SideTest(ABC):
    """The images that a side can be judged on, which are known before its answers are."""

    def __init__(self, name: str, listing: Listing, backbone: str, select_on: str, seen: Set[str]) -> None:
        """`backbone` is a fingerprint, and `seen` names the images that it is known to have trained or validated on."""
        self.name, self.listing, self.backbone, self.select_on, self.seen = name, listing, backbone, select_on, seen

    @abstractmethod
    def predictions(self, places: list[int]) -> list[Predictions]:
        """Return each run's, on the images at these places of the listing."""


class StoredTest(SideTest):
    """The test that a search gave its runs. It needs no model and no image."""

    def __init__(self, side: ComparedModel, dataset: str) -> None:
        assert side.search
        self.search, self.dataset, self._runs = side.search, dataset, side.runs
        listing, manifest = self.search.listings[dataset], self.search.manifest
        backbone = manifest.backbones.get(side.runs[0].params.get("backbone", ""), manifest.backbone_fingerprint)
        super().__init__(side.name, listing, backbone, self.search.settings.select_on, {*listing.pool})

    def predictions(self, places: list[int]) -> list[Predictions]:
        folder, count, found = self.search.folder, len(self.listing.labels), []
        for run in self._runs:
            stored = folder.predictions(run, self.dataset)
            assert stored
            if any(each is not None and each.shape != (count,) for each in (stored.predicted, stored.among_all)):
                raise InputError(
                    f"The predictions in {folder.folder_of(run, self.dataset)} are not those of the search's "
                    f"{count:,} test images. Restore them, or score the prompts again with --data."
                )
            found.append(stored.take(places))
        return found
