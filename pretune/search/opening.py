"""Going on in a folder: refusing a definition that may not follow its own, and entering the right round.

When its data has changed, a classifier's search begins a new round beside the earlier ones.
"""

from dataclasses import replace

from pretune.config.definition import Definition
from pretune.config.space import Choice
from pretune.data.listing import Listing, image_changes
from pretune.data.sources import dataset_names
from pretune.decision.groups import seeds_begun
from pretune.decision.plan import planned_trials
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.features.needs import VARIED
from pretune.model.prompt import Prompt
from pretune.observer import Observer
from pretune.search.preparation import Inputs
from pretune.store.following import own_augment, space_changes, with_implied
from pretune.store.guarding import check_folder
from pretune.store.manifest import Manifest
from pretune.store.remote import Place
from pretune.store.run import Run, label, ranked

_LEADERS = 3


def admitted(place: Place, definition: Definition) -> Definition:
    """Return the definition to go on with here. Refuse what can be refused before anything slow is loaded."""
    place.folder.check_unused()
    names = dataset_names(definition.settings.sources)
    if manifest := place.manifest():
        place.folder.check_settings(definition, manifest)
        definition = _continuing(definition, manifest, place.folder.runs())
    _check_files(place, manifest.datasets if manifest else names)
    if manifest and definition.settings.validation.makes_classifier:  # whose data may have changed
        _check_files(place.next_round(), names)
    return definition


def entered(place: Place, inputs: Inputs, observer: Observer) -> tuple[Place, Search]:
    """Return the round to work in, this or the next, and its search. Only whoever holds the lock may."""
    current, manifest = _with_manifest(place, inputs, observer)
    registry, earlier = inputs.definition.registry, place.manifest()
    manifest = with_implied(manifest, current.folder.runs(manifest), registry)
    if current is place and earlier and (changes := space_changes(earlier.parameters, manifest.parameters)):
        observer.note(
            f"This is version {len(manifest.spaces)} of the space: {'; '.join(changes)}. "
            "Earlier trials stay, inform the sampler, and can still win."
        )
    listings = dict(zip(manifest.datasets, inputs.first.listings.values(), strict=True))
    search = _with_winner_reopened(Search.of(current.folder, manifest, registry), observer)
    return current, search.with_manifest(replace(manifest, planned=planned_trials(search)), listings)


def _with_manifest(place: Place, inputs: Inputs, observer: Observer) -> tuple[Place, Manifest]:
    folder, definition, new, listings = place.folder, inputs.definition, inputs.manifest(), inputs.first.listings
    is_outgrown = definition.settings.validation.makes_classifier and _is_outgrown_by(place, new, listings)
    of_images = _image_changes(place, new, listings)
    folder.tidy()
    if place.storage:
        if not is_outgrown:  # whoever is refused must not have displaced the driver that is running
            folder.continued(definition, new, place.storage.manifest(), of_images)
        if fetched := place.storage.take_over():
            observer.note(f"{fetched} runs were fetched from {place.storage.place}.")
    if not is_outgrown:
        return place, folder.continued(definition, new, folder.manifest(), of_images)

    following = place.next_round()
    if following.storage:
        following.storage.take_over()
    observer.note(
        f"The data has changed, so round {following.folder.round} begins, with the earlier leaders first. "
        "Earlier rounds stay in the folder, and their scores are not ranked with the new ones."
    )
    return following, following.folder.continued(definition, _succeeded_by(place, new), None)


def _check_files(place: Place, datasets: list[str]) -> None:
    check_folder(place.folder, datasets, place.storage)
    if place.storage:
        place.storage.check_replaceable(datasets)


def _is_outgrown_by(place: Place, manifest: Manifest, listings: dict[str, Listing]) -> bool:
    """Tell whether this is the round's data, changed. Data that shares no image with it is other data."""
    stored = place.manifest()
    if stored is None or stored.has_data_of(manifest) or len(stored.datasets) != len(listings):
        return False
    if not {*stored.backbones.values()} & {*manifest.backbones.values()}:
        return False
    return all(_names(old) & _names(new) for old, new in zip(place.listings(), listings.values(), strict=True))


def _image_changes(place: Place, manifest: Manifest, listings: dict[str, Listing]) -> list[str]:
    stored = place.manifest()
    if stored is None or stored.has_data_of(manifest):
        return []
    pairs = zip(place.listings(), listings.values(), strict=False)
    return [line for old, new in pairs if old for line in image_changes(old, new)]


def _succeeded_by(place: Place, manifest: Manifest) -> Manifest:
    stored = place.manifest()
    assert stored
    search = Search.of(place.folder, stored)
    runs = [*filter(None, [search.winner]), *ranked(search.runs)]
    leaders = [*{search.space.identity(run.params): run.params for run in runs}.values()][:_LEADERS]
    return replace(manifest, begun_by=stored.begun_by, round=place.folder.round + 1, leaders=leaders or stored.leaders)


def is_winner_damaged(search: Search) -> bool:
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
