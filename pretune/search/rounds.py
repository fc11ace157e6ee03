"""Data that grows. A cross-validated search then begins a new round in its folder, beside the earlier ones."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pretune.config.spec import Spec
from pretune.runs.changes import image_changes
from pretune.runs.folder import SearchFolder
from pretune.runs.observer import Observer
from pretune.runs.records import Listing, Manifest, ranked
from pretune.runs.storage import Storage
from pretune.runs.stored import StoredSearch
from pretune.search.resuming import storage_of, stored_manifest
from pretune.search.variants import Variants

_LEADERS = 3


@dataclass(frozen=True)
class Round:
    """One round's place in the search's folder, and in any storage."""

    folder: SearchFolder
    storage: Storage | None

    @classmethod
    def of(cls, spec: Spec, folder: SearchFolder) -> Self:
        return cls(folder, storage_of(spec, folder))

    @classmethod
    def latest(cls, spec: Spec, path: Path) -> Self:
        found = cls.of(spec, SearchFolder.latest(path))
        while spec.settings.cross_validates and (later := cls.of(spec, found.folder.next_round())).manifest():
            found = later
        return found

    def manifest(self) -> Manifest | None:
        return stored_manifest(self.folder, self.storage)

    def listings(self) -> list[Listing | None]:
        manifest = self.manifest()
        return [*map(self._listing, manifest.datasets)] if manifest else []

    def entered(self, variants: Variants, observer: Observer) -> tuple[Self, Manifest]:
        """Return the round to work in, this or the next, and its manifest. Only whoever holds the lock may."""
        folder, new, inputs = self.folder, variants.manifest(), variants.first
        listings = inputs.listings()
        is_outgrown = inputs.spec.settings.cross_validates and self._is_outgrown_by(new, listings)
        of_images = self._image_changes(new, listings)
        folder.tidy()
        if self.storage:
            if not is_outgrown:  # whoever is refused must not have displaced the driver that is running
                folder.continued(new, self.storage.manifest(), of_images)
            if fetched := self.storage.take_over():
                observer.note(f"{fetched} runs were fetched from {self.storage.place}.")
        if not is_outgrown:
            return self, folder.continued(new, folder.manifest(), of_images)

        following = self.of(inputs.spec, folder.next_round())
        if following.storage:
            following.storage.take_over()
        observer.note(
            f"The data has changed, so round {following.folder.round} begins, with the earlier leaders first. "
            "Earlier rounds stay in the folder, and their scores are not ranked with the new ones."
        )
        return following, following.folder.continued(self._succeeded_by(new), None)

    def _is_outgrown_by(self, manifest: Manifest, listings: dict[str, Listing]) -> bool:
        """Tell whether this is the round's data, changed. Data that shares no image with it is other data."""
        stored = self.manifest()
        if stored is None or stored.has_data_of(manifest) or len(stored.datasets) != len(listings):
            return False
        if not {*stored.known_backbones.values()} & {*manifest.known_backbones.values()}:
            return False
        return all(_names(old) & _names(new) for old, new in zip(self.listings(), listings.values(), strict=True))

    def _image_changes(self, manifest: Manifest, listings: dict[str, Listing]) -> list[str]:
        stored = self.manifest()
        if stored is None or stored.has_data_of(manifest):
            return []
        pairs = zip(self.listings(), listings.values(), strict=False)
        return [line for old, new in pairs if old for line in image_changes(old, new)]

    def _succeeded_by(self, manifest: Manifest) -> Manifest:
        stored = self.manifest()
        assert stored
        search = StoredSearch(self.folder, stored, self.folder.records())
        runs = [*filter(None, [search.winner]), *ranked(search.records)]
        leaders = [*{search.space.identity(run.params): run.params for run in runs}.values()][:_LEADERS]
        return replace(manifest, round=self.folder.round + 1, leaders=leaders or stored.leaders)

    def _listing(self, dataset: str) -> Listing | None:
        return self.folder.listing(dataset) or (self.storage.listing(dataset) if self.storage else None)


def _names(listing: Listing | None) -> set[str]:
    return {*listing.pool, *listing.images} if listing else set()
