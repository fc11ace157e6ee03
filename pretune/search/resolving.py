"""Which search a command means, and where it is kept: its folder, any storage, and its round. No torch is imported.

When its data has changed, a classifier's search begins a new round beside the earlier ones.
"""

import glob
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pretune import migrate
from pretune.config.definition import Definition
from pretune.config.keys import keyed
from pretune.config.request import Request, Stored
from pretune.config.settings import SETTINGS, Settings
from pretune.config.space import Choice
from pretune.data.listing import Listing, image_changes
from pretune.data.sources import dataset_names
from pretune.decision.groups import seeds_begun
from pretune.decision.plan import planned_trials
from pretune.decision.search import Search
from pretune.errors import InputError, bullets, some
from pretune.features.needs import VARIED
from pretune.kinds import spell
from pretune.observer import Observer
from pretune.parts.core.identities import PASSED, in_words, owners
from pretune.parts.core.part import Part
from pretune.paths import user_path
from pretune.store.folder import MANIFEST_FILE, SearchFolder
from pretune.store.following import own_augment, space_changes, unrecorded_code, with_implied
from pretune.store.guarding import check_folder
from pretune.store.manifest import Manifest
from pretune.store.remote import Storage
from pretune.store.run import Run, label, ranked
from pretune.version import __version__

if TYPE_CHECKING:
    from pretune.search.preparation import Inputs

_LEADERS = 3


def resolve(
    space: str | Path | None,
    overrides: Mapping[str, object],
    out: Path | None,
    *,
    in_storage: bool = True,
    parts: Sequence[type[Part]] = (),
) -> tuple[Definition, Path]:
    """Return the definition and its folder.

    Without a `space`, the overrides change the definition that `out` holds. They do so too if an earlier release began
    that search, since the shipped files and the defaults may have changed under the command.
    """
    if space is None and out is None:
        raise InputError("Give a search file with --space, or the folder of a search to go on with, with --out.")
    request = Request(space, overrides, parts=parts)
    manifest = SearchFolder.latest(user_path(out)).manifest() if out else None
    definition = _on(request, out, manifest) if out and manifest else request.resolved()
    out = out or _default_folder(definition)
    latest = Place.latest(definition.settings, user_path(out), in_storage=in_storage).manifest()
    if latest and latest != manifest:
        return _on(request, out, latest), out
    if space is None and not manifest:
        raise InputError(f"{out} holds no search to go on with. To begin one there, give a search file with --space.")
    return definition, out


def _on(request: Request, out: Path, manifest: Manifest) -> Definition:
    """Resolve a request for a folder that holds a search."""
    stored = Stored(manifest.definition(), str(out / MANIFEST_FILE), manifest.plugin_copies)
    if request.space is None:
        _check_parts(request, out, manifest)
        definition = request.resolved(stored)
        if names := [plugin.name for plugin in definition.registry.plugins]:
            definition = definition.noting([f"This runs the plugins of {out}: {some(names)}."], warns=False)
    elif manifest.begun_by == __version__:
        definition = request.resolved()
    else:
        definition = _with_what_is_kept(request.resolved(stored), request, out)
    return definition.noting([*unrecorded_code(definition.registry.digests(), manifest)], warns=True)


def _check_parts(request: Request, out: Path, manifest: Manifest) -> None:
    given = {PASSED + getattr(part, "name", "") for part in request.parts}
    for owner in owners(manifest.code):
        if owner.startswith(PASSED) and owner not in given:
            raise InputError(f"{out} was run with {in_words(owner)}. Go on with it from Python, with that in parts.")


def _with_what_is_kept(definition: Definition, request: Request, out: Path) -> Definition:
    """Say where a search differs from the one that the same command would begin today."""
    today: dict[str, Any] = {}
    with suppress(InputError):
        today = request.resolved().identity()
    kept = {key: value for key, value in definition.identity().items() if today and today.get(key) != value}
    if today and not kept:
        return definition
    values = f" ({', '.join(f'{key}: {spell(value)}' for key, value in kept.items())})" if kept else ""
    note = (
        f"{out} was begun by an earlier release, and keeps the definition that it has stored{values}. "
        "For today's defaults and shipped spaces, give a new --out."
    )
    if "near_copies" in kept:
        note += " If its data has near-copies, they flatter its scores."
    return definition.noting([note], warns=not kept or any(key == "backbone" or key not in SETTINGS for key in kept))


def _default_folder(definition: Definition) -> Path:
    """Its name has a hash of the definition, so a search whose shipped space has changed since lies under another."""
    folder = definition.default_folder()
    if not definition.shipped or folder.exists():
        return folder
    siblings = sorted(folder.parent.glob(f"{glob.escape(definition.folder_prefix)}*"))
    found = [path for path in siblings if _may_have_been_meant(path, definition)]
    if found[1:]:
        listed = bullets([*map(str, found)])
        raise InputError(f"This command may mean any of these searches. Name one, or a new one, with --out:{listed}")
    return found[0] if found else folder


def _may_have_been_meant(path: Path, definition: Definition) -> bool:
    with suppress(InputError):
        if manifest := SearchFolder(path).manifest():
            stored = manifest.shaping_settings | keyed(manifest.parameters)
            return migrate.may_have_been_meant(manifest.begun_by, stored, definition.identity(), definition.shipped)
    return False


@dataclass(frozen=True)
class Place:
    """One round's place in the search's folder, and in any storage."""

    folder: SearchFolder
    storage: Storage | None

    @classmethod
    def latest(cls, settings: Settings, path: Path, *, in_storage: bool = True) -> Self:
        folder, where = SearchFolder.latest(path), settings.storage if in_storage else None
        found = cls(folder, Storage(where, folder) if where and Path(where) != path.parent else None)
        while found._has_rounds and (later := found._next_round()).manifest():
            found = later
        return found

    def manifest(self) -> Manifest | None:
        """Return the folder's own, unless it has none, or the search has since been edited on another machine."""
        ours, theirs = self.folder.manifest(), self.storage.manifest() if self.storage else None
        return theirs if theirs and (not ours or ours.is_behind(theirs)) else ours

    def listings(self) -> list[Listing | None]:
        manifest = self.manifest()
        return [*map(self._listing, manifest.datasets)] if manifest else []

    def admitted(self, definition: Definition) -> Definition:
        """Return the definition to go on with here. Refuse what can be refused before anything slow is loaded."""
        self.folder.check_unused()
        names = dataset_names(definition.settings.sources)
        if manifest := self.manifest():
            self.folder.check_settings(definition, manifest)
            definition = _continuing(definition, manifest, self.folder.runs())
        self._check_files(manifest.datasets if manifest else names)
        if manifest and definition.settings.validation.makes_classifier:  # whose data may have changed
            self._next_round()._check_files(names)
        return definition

    def entered(self, inputs: "Inputs", observer: Observer) -> tuple[Self, Search]:
        """Return the round to work in, this or the next, and its search. Only whoever holds the lock may."""
        place, manifest = self._with_manifest(inputs, observer)
        registry, earlier = inputs.definition.registry, self.manifest()
        manifest = with_implied(manifest, place.folder.runs(manifest), registry)
        if place is self and earlier and (changes := space_changes(earlier.parameters, manifest.parameters)):
            observer.note(
                f"This is version {len(manifest.spaces)} of the space: {'; '.join(changes)}. "
                "Earlier trials stay, inform the sampler, and can still win."
            )
        listings = dict(zip(manifest.datasets, inputs.first.listings.values(), strict=True))
        search = _with_winner_reopened(Search.of(place.folder, manifest, registry), observer)
        return place, search.with_manifest(replace(manifest, planned=planned_trials(search)), listings)

    def save(self, search: Search) -> None:
        self.folder.save_manifest(search.manifest, search.listings)
        if self.storage:
            self.storage.send_manifest()

    def _with_manifest(self, inputs: "Inputs", observer: Observer) -> tuple[Self, Manifest]:
        folder, definition, new, listings = self.folder, inputs.definition, inputs.manifest(), inputs.first.listings
        is_outgrown = definition.settings.validation.makes_classifier and self._is_outgrown_by(new, listings)
        of_images = self._image_changes(new, listings)
        folder.tidy()
        if self.storage:
            if not is_outgrown:  # whoever is refused must not have displaced the driver that is running
                folder.continued(definition, new, self.storage.manifest(), of_images)
            if fetched := self.storage.take_over():
                observer.note(f"{fetched} runs were fetched from {self.storage.place}.")
        if not is_outgrown:
            return self, folder.continued(definition, new, folder.manifest(), of_images)

        following = self._next_round()
        if following.storage:
            following.storage.take_over()
        observer.note(
            f"The data has changed, so round {following.folder.round} begins, with the earlier leaders first. "
            "Earlier rounds stay in the folder, and their scores are not ranked with the new ones."
        )
        return following, following.folder.continued(definition, self._succeeded_by(new), None)

    @property
    def _has_rounds(self) -> bool:
        manifest = self.manifest()
        return manifest is not None and manifest.definition().settings.validation.makes_classifier

    def _next_round(self) -> Self:
        folder = self.folder.next_round()
        return type(self)(folder, self.storage and Storage(self.storage.root, folder))

    def _check_files(self, datasets: list[str]) -> None:
        check_folder(self.folder, datasets, self.storage)
        if self.storage:
            self.storage.check_replaceable(datasets)

    def _is_outgrown_by(self, manifest: Manifest, listings: dict[str, Listing]) -> bool:
        """Tell whether this is the round's data, changed. Data that shares no image with it is other data."""
        stored = self.manifest()
        if stored is None or stored.has_data_of(manifest) or len(stored.datasets) != len(listings):
            return False
        if not {*stored.backbones.values()} & {*manifest.backbones.values()}:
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
        search = Search.of(self.folder, stored)
        runs = [*filter(None, [search.winner]), *ranked(search.runs)]
        leaders = [*{search.space.identity(run.params): run.params for run in runs}.values()][:_LEADERS]
        return replace(
            manifest, begun_by=stored.begun_by, round=self.folder.round + 1, leaders=leaders or stored.leaders
        )

    def _listing(self, dataset: str) -> Listing | None:
        return self.folder.listing(dataset) or (self.storage.listing(dataset) if self.storage else None)


def is_winner_damaged(search: Search) -> bool:
    from pretune.model.prompt import Prompt  # which imports torch, as finding a search should not

    if not (winner := search.winner):
        return False
    paths = (search.folder.prompt_path(winner, name) for name in search.manifest.datasets)
    try:
        for path in filter(None, paths):
            Prompt.load(path)
    except InputError:
        return True
    return False


def _with_winner_reopened(search: Search, observer: Observer) -> Search:
    """A winner whose prompt is damaged becomes a run that was interrupted before its first epoch."""
    if not is_winner_damaged(search):
        return search
    winner = search.required_winner()
    observer.note(f"The prompt of the winner, {label(winner)}, is damaged or gone, so that run is trained again.")
    begun = replace(winner, state="running", started=0, ended=0, seconds=0, is_retrained=True)
    search.folder.save(replace(begun, curve=[], results={}))
    return Search.of(search.folder, search.manifest, search.registry)


def _continuing(definition: Definition, manifest: Manifest, runs: list[Run]) -> Definition:
    """Keep the extent of any confirmation that the folder has begun.

    A backbone or an augmentation that has been a choice stays one, if only of one value, since runs differ in it.
    """
    settings = replace(definition.settings, confirm_seeds=max(definition.settings.confirm_seeds, seeds_begun(runs)))
    if not settings.confirm:
        settings = replace(settings, confirm_top=manifest.definition().settings.confirm_top)
    lone = {name: getattr(settings, name) for name in VARIED if name in manifest.parameters}
    if "augment" in lone:
        lone["augment"] = lone["augment"] or own_augment(settings.data)
    choices = {name: Choice((value,)) for name, value in lone.items() if value}
    space = replace(definition.space, searched=choices | definition.space.searched)
    return replace(definition, settings=settings, space=space)


def _names(listing: Listing | None) -> set[str]:
    return {*listing.pool, *listing.images} if listing else set()
