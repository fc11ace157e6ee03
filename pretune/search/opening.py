"""Going on in a folder: refusing a definition that may not follow its own, and entering the right round.

When its data has changed, a classifier's search begins a new round beside the earlier ones.
"""

from dataclasses import replace
from pathlib import Path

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
from pretune.store.following import (
    corrected_presets,
    own_augment,
    space_changes,
    stored_names,
    with_implied,
    with_unstated_basis,
)
from pretune.store.guarding import check_folder
from pretune.store.manifest import Manifest
from pretune.store.remote import Place
from pretune.store.run import Run, label, ranked

_LEADERS = 3


def admitted(place: Place, definition: Definition) -> Definition:
    """Return the definition to go on with here. Refuse what can be refused before anything slow is loaded."""
    if manifest := place.manifest():
        definition = replace(definition, stored_names=stored_names(manifest, definition.settings.sources))
        place.folder.check_settings(definition, manifest)
        definition = _continuing(definition, manifest, place.folder.runs())
    _check_files(place, [*definition.sources])
    if manifest and definition.settings.validation.makes_classifier:  # whose data may have changed
        _check_files(place.next_round(), [*definition.sources])
    for other in definition.settings.reuse or []:
        if Path(other) != place.folder.path:
            Search.open(Path(other))
    return definition


def entered(place: Place, inputs: Inputs, observer: Observer) -> tuple[Place, Search]:
    """Return the round to work in, this or the next, and its search. Only whoever holds the lock may."""
    folder, definition, new = place.folder, inputs.definition, inputs.manifest()
    folder.tidy(observer.note)
    if place.storage:
        if not _is_outgrown_by(place, new, inputs):  # whoever is refused must not have displaced the running driver
            folder.continued(definition, new, place.storage.manifest(), _image_changes(place, new, inputs))
        if fetched := place.storage.take_over():
            observer.note(f"{fetched} runs were fetched from {place.storage.place}.")
    current, search = foreseen(place, inputs, observer)
    if current is not place and current.storage:
        current.storage.take_over()
    return current, _with_winner_reopened(search, observer)


def foreseen(place: Place, inputs: Inputs, observer: Observer) -> tuple[Place, Search]:
    """Return the same, as far as the folder itself tells it. This writes nothing."""
    definition, new, earlier = inputs.definition, inputs.manifest(), place.folder.manifest()
    _check_repeated(definition, new, observer)
    if _is_outgrown_by(place, new, inputs):
        current, earlier = place.next_round(), None
        observer.note(
            f"The data has changed, so round {current.folder.round} begins, with the earlier leaders first. "
            "Earlier rounds stay in the folder, and their scores are not ranked with the new ones."
        )
        manifest = current.folder.continued(definition, _succeeded_by(place, new), None)
    else:
        current, manifest = place, place.folder.continued(definition, new, earlier, _image_changes(place, new, inputs))
    runs, registry = current.folder.runs(manifest), definition.registry
    manifest = with_implied(with_unstated_basis(manifest, earlier, runs, registry), runs, registry)
    changes = space_changes(earlier.parameters, manifest.parameters) if earlier else []
    changes += (
        [f"pretune has corrected the preset {name}" for name in corrected_presets(earlier, new)] if earlier else []
    )
    if changes and not manifest.rows:
        observer.note(
            f"This is version {len(manifest.spaces)} of the space: {'; '.join(changes)}. "
            "Earlier trials stay, inform the sampler, and can still win."
        )
    search = Search.of(current.folder, manifest, registry)
    return current, search.with_manifest(replace(manifest, planned=planned_trials(search)), inputs.first.listings)


def _check_repeated(definition: Definition, new: Manifest, observer: Observer) -> None:
    """Other images under another name are other data, and must not stand in that data set's column."""
    for name, source in definition.sources.items():
        then = definition.repeated.get(name, {})
        if all(then.get(draw, each) == each for draw, each in new.fingerprints[name].items()):
            continue
        text = f"The images in {source} are not those that {name} had in the search that this repeats."
        if dataset_names([source]) != [name]:
            raise InputError(f"{text} Give its data sets under their own names, or in their order.")
        observer.note(f"{text} The scores will differ.")


def _check_files(place: Place, datasets: list[str]) -> None:
    check_folder(place.folder, datasets, place.storage)
    if place.storage:
        place.storage.check_replaceable(datasets)


def _is_outgrown_by(place: Place, manifest: Manifest, inputs: Inputs) -> bool:
    """Tell whether this is a classifier's data, changed. Data that shares no image with it is other data."""
    stored = place.manifest()
    if not (stored and inputs.definition.settings.validation.makes_classifier) or stored.has_data_of(manifest):
        return False
    if not {*stored.backbones.values()} & {*manifest.backbones.values()}:
        return False
    earlier = place.listings()
    return all(_names(earlier.get(name)) & _names(listing) for name, listing in inputs.first.listings.items())


def _image_changes(place: Place, manifest: Manifest, inputs: Inputs) -> list[str]:
    stored = place.manifest()
    changed = stored.changed_data(manifest) if stored else []
    old, new = place.listings() if changed else {}, inputs.first.listings
    return [line for name in changed if name in old and name in new for line in image_changes(old[name], new[name])]


def _succeeded_by(place: Place, manifest: Manifest) -> Manifest:
    stored = place.manifest()
    assert stored
    search = Search.of(place.folder, stored)
    runs = [*filter(None, [search.single_winner]), *ranked(search.runs)]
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
    begun = replace(winner, state="running", started=0, ended=0, seconds=0, is_retrained=True, curve=[], results={})
    search.folder.save(begun)
    runs = [begun if run.key == winner.key else run for run in (*search.runs, *search.outdated)]
    return search.sorting(runs).with_manifest(search.manifest, search.listings)  # an ensemble of it no longer counts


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
