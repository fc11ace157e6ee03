"""Which definitions may follow one another in a folder: an edited space, mended code, and a grid with more cells."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pretune.config.definition import Definition
from pretune.config.keys import keyed
from pretune.config.settings import SETTINGS, USUAL_VIEWS
from pretune.data.sources import WITHOUT_FILES, dataset_names
from pretune.errors import some
from pretune.features.needs import VARIED
from pretune.parts.core.bytecode import Digests
from pretune.parts.core.identities import changed_pieces, in_words, owners, used_by
from pretune.parts.core.parameter import Params, base_method
from pretune.parts.core.registry import Registry, without_idle_switches
from pretune.parts.presets import CROPS, PRESETS
from pretune.store.manifest import CODE, Implied, Manifest, draw_key
from pretune.store.run import Run

_BY_CONTENT = (
    "data",
    "unlabelled",
    "backbone",
    "layout",
    "literal",
    "columns.path",
    "columns.label",
    "columns.split",
    "columns.group",
)
_OF_THE_CELLS = ("seeds", "shots", "seed")
_OF_THE_SAMPLER = ("sampler", "asha", "asha.first_rung", "asha.reduction")
_KEEP_EARLIER = "To add to the grid, list the earlier ones too"
_LIST_BOTH = "To search over both, list them in brackets"


def stored_names(stored: Manifest, sources: list[str]) -> dict[str, str]:
    """Return the name in the folder of each source. A data set is known by its place, its name, or else its position.

    Its content is compared later. A grid that keeps some data set goes by no position, since it may swap another. One
    that the folder has never had gets a name that no other has had.
    """
    by_place, own = stored.definition().stored_names, dict(zip(sources, dataset_names(sources), strict=True))
    names = {source: by_place[source] for source in sources if source in by_place}
    known = [*dict.fromkeys([*stored.datasets, *stored.fingerprints])]
    names |= {
        source: name for source, name in own.items() if source not in names and name in {*known} - {*names.values()}
    }
    unnamed = [source for source in sources if source not in names]
    gone = [name for name in stored.datasets if name not in names.values()]
    may_be_swapped = names and stored.definition().settings.can_grow and not stored.joint_fingerprints
    if len(unnamed) == len(gone) and not may_be_swapped:
        return names | dict(zip(unnamed, gone, strict=True))
    return names | dict(zip(unnamed, dataset_names([*known, *unnamed])[len(known) :], strict=True))


def changed_settings(definition: Definition, stored: Manifest) -> Iterator[str]:
    """Yield the differences that are refused. Data and backbones may have moved, and are judged by content."""
    settings, earlier = definition.settings, stored.definition().settings
    grows = settings.can_grow and earlier.can_grow
    # The words for a classifier's classes are part of the data's content, and grow with it.
    free = {*_BY_CONTENT, "plugins", *(["class_names"] if earlier.validation.makes_classifier else [])}
    # A draw that both have shows that the data is the same.
    if grows and any(draw_key(draw) in stored.draws for draw in settings.draws):
        free |= {*_OF_THE_CELLS}
    if grows and (settings.rows or earlier.rows):  # whose searches are known by these
        free |= {*_OF_THE_SAMPLER}
    if settings.is_grid != earlier.is_grid and settings.sampler == earlier.sampler:
        yield "rows: " + ("it had none" if settings.rows else "it had some, and now has none")
    now, had = {*definition.sources}, {*stored.datasets}
    if now != had and not (grows and now & had):
        remedy = _KEEP_EARLIER if grows else "Only rows and a grid can take more data sets, or fewer"
        yield f"data: was {some(stored.datasets)}, is now {some([*definition.sources])}. {remedy}"
    elif stored.joint_fingerprints and had - now:
        yield f"data: an earlier release knew {some(stored.datasets)} only together. Resume once with them all, first"
    has_crops = any(base_method(params) in CROPS for params in stored.defaults)
    if has_crops and {settings.views, earlier.views} == {None, USUAL_VIEWS}:  # which are otherwise the same
        yield f"views: was {json.dumps(earlier.views)}, is now {json.dumps(settings.views)}"
    before, given = stored.shaping_settings | keyed(stored.parameters), definition.identity()
    for key in given.keys() & SETTINGS.keys() - free:
        old, new = before[key], given[key]
        if old == new:
            continue
        is_searched = key == "augment" and (isinstance(old, list) or isinstance(new, list))
        if is_searched and all(each or own_augment(before["data"]) for each in (old, new)):
            continue
        remedy = f". {_LIST_BOTH}" if key == "augment" and not is_searched else ""
        remedy = f". {_KEEP_EARLIER}" if grows and key in ("seeds", "shots") else remedy
        yield f"{key}: was {json.dumps(old)}, is now {json.dumps(new)}{remedy}"


def unrecorded_code(digests: Digests, stored: Manifest) -> Iterator[str]:
    """Yield a warning for code that the stored runs may have used in another version, for all that anybody can tell."""
    for owner in [] if stored.is_code_whole else owners(stored.code):
        if used := used_by(owner, digests):
            yield (
                f"An earlier release began this search, and did not record the code that {in_words(owner)} uses: "
                f"{some(used)}. From now on a change to it is noticed. If it has changed already, the earlier results "
                "are stale, so start again with a new --out."
            )


def changed_content(new: Manifest, stored: Manifest, of_images: Sequence[str]) -> Iterator[str]:
    """`of_images` says what is known of any change to the data."""

    def change(key: str, now: str, then: str) -> str:
        return f"{key}: the content of {now} is not what it was " + (f"in {then}" if now != then else "at the start")

    places, earlier = new.definition().sources, stored.definition().sources
    for name in stored.changed_data(new):
        place = places.get(name, name)
        is_other = earlier.get(name, place) != place and new.definition().settings.can_grow
        yield change("data", place, earlier.get(name, place)) + (f". {_KEEP_EARLIER}" if is_other else "")
    yield from (f"data: {line}" for line in of_images)
    weights = stored.encoders
    if "backbone" in stored.parameters | new.parameters:
        weights = stored.backbones | weights
    elif stored.backbone_fingerprint != new.backbone_fingerprint:
        now, then = new.settings["backbone"], stored.settings["backbone"]
        yield change("backbone", now, then) + (f". {_LIST_BOTH}" if now != then else "")
    for name, fingerprint in weights.items():
        if (new.backbones | new.encoders).get(name, fingerprint) != fingerprint:
            key = "encoders" if name in stored.encoders else "backbone"
            yield f"{key}: the weights of {name} are not those that this search has used"


def continuation(stored: Manifest, new: Manifest) -> Manifest:
    """Return the manifest to go on with: the new definition, and all that the folder has known before."""
    is_edited = new.parameters != stored.parameters or bool(corrected_presets(stored, new))
    is_published = stored.provenance.published_backbone and new.provenance.published_backbone
    departures = [*dict.fromkeys([*stored.provenance.departures, *new.provenance.departures])]
    provenance = replace(stored.provenance, published_backbone=is_published, departures=departures)
    has_other_data = {*new.datasets} != {*stored.datasets}
    if has_other_data or new.rows:
        precisions = stored.provenance.precision, stored.provenance.image_precision
        provenance = replace(new.provenance, precision=precisions[0], image_precision=precisions[1])
    unverified = {} if has_other_data else stored.joint_fingerprints
    fingerprints = {name: stored.fingerprints.get(name, {}) | own for name, own in new.fingerprints.items()}
    return replace(
        new,
        search_id=stored.search_id,
        begun_by=stored.begun_by,
        spaces=new.spaces if new.rows and is_edited else [*stored.spaces, *(new.spaces if is_edited else [])],
        leaders=stored.leaders,
        unvaried=_formerly_fixed(stored, new) | stored.unvaried,
        implied=stored.implied,
        unstated_basis=stored.unstated_basis,
        unstated_code=stored.unstated_code,
        fingerprints=stored.fingerprints | fingerprints,
        traits=stored.traits | new.traits,
        joint_fingerprints={draw: each for draw, each in unverified.items() if draw not in new.draws},
        backbones=stored.backbones | new.backbones,
        encoders=stored.encoders | new.encoders,
        versions=stored.versions,
        provenance=provenance if is_edited or has_other_data or new.rows else stored.provenance,
        redrawn=stored.redrawn if new.redrawn is None else new.redrawn,
        round=stored.round,
    )


def corrected_presets(stored: Manifest, new: Manifest) -> list[str]:
    """Return the methods whose presets have other values now, though the space is the same. That counts as an edit."""
    before = {params["method"]: params for params in stored.defaults} if new.parameters == stored.parameters else {}

    def differs(now: Params, then: Params) -> bool:
        then = dict.fromkeys(CROPS.get(now["method"], ())) | then
        return any(now[name] not in (None, then[name]) for name in now.keys() & then.keys() - {"backbone"})

    return [
        now["method"]
        for now in new.defaults
        if now["method"] in PRESETS and differs(now, before.get(now["method"], now))
    ]


def with_implied(manifest: Manifest, runs: list[Run], registry: Registry) -> Manifest:
    """Record the newer parameters that some runs lack, whose default is to do without them."""
    implied = [*manifest.implied]
    counted = (manifest.completed(run) for run in runs if run.is_trained and not manifest.changed_code(run))
    for params in (params for run in counted for params in (run.params, *run.by_data.values())):
        complete = registry.configure(params)
        for name in (name for name in complete if name not in params):
            when = {each: complete.get(each) for each in ("method", *registry.parameters[name].when.reads)}
            if (found := Implied(name, complete[name], when)) not in implied:
                implied.append(found)
    return replace(manifest, implied=implied)


def with_unstated_basis(manifest: Manifest, stored: Manifest | None, runs: list[Run], registry: Registry) -> Manifest:
    """Record what the runs that name no basis depend on, when a search first meets them."""
    unstated = [run for run in runs if not run.basis]
    if not (stored and unstated) or manifest.unstated_basis:
        return manifest
    others = (CODE, *(f"data/{name}/" for name in manifest.datasets if name not in stored.datasets))
    basis = {key: value for key, value in manifest.facts.items() if not key.startswith(others)}
    now = registry.digests(as_text=not stored.is_code_whole)
    kept = [
        owner
        for owner in owners(stored.code)
        if owner in now and not changed_pieces(owner, stored.code, now, is_whole=stored.is_code_whole)
    ]

    def code_of(run: Run) -> dict[str, str]:
        """One that had a part which is gone may have used any code that has changed."""
        is_known = not run.is_trained or registry.knows(without_idle_switches(run.params))
        used = registry.owners_in(run.params) if is_known else {*owners(stored.code)} - {*kept}
        return {CODE + owner: manifest.facts[CODE + owner] if owner in kept else "unknown" for owner in sorted(used)}

    code = {f"{run.role}/{run.number}": used for run in unstated if (used := code_of(run))}
    return replace(manifest, unstated_basis=basis, unstated_code=code)


def space_changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Say how the `parameters` of two versions differ."""

    def shown(value: Any) -> str:
        return "unset" if value is None else json.dumps(value, ensure_ascii=False)

    changed = (name for name in old | new if old.get(name) != new.get(name))
    return [f"{name} was {shown(old.get(name))} and is now {shown(new.get(name))}" for name in changed]


def _formerly_fixed(stored: Manifest, new: Manifest) -> dict[str, Any]:
    before = {name: stored.settings[name] for name in VARIED}
    before["augment"] = before["augment"] or own_augment(stored.settings["data"])
    return {name: before[name] for name in VARIED if name in new.parameters and name not in stored.parameters}


def own_augment(data: str | list[str]) -> str | None:
    """Return what an unset `augment` means, if it means the same for all the data sets."""
    if isinstance(data, list):
        return None if WITHOUT_FILES.keys() & data else "reference"
    return "none" if data in WITHOUT_FILES else "reference"
