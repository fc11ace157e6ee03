"""Which definitions may follow one another in a folder: any edit of the space, and none that spoils a comparison."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pretune.config.definition import Definition
from pretune.config.keys import keyed
from pretune.config.settings import SETTINGS
from pretune.data.sources import DIGITS
from pretune.errors import some
from pretune.features.needs import VARIED
from pretune.parts.core.bytecode import Digests
from pretune.parts.core.identities import changed_pieces, in_words, named_pieces, owners, used_by
from pretune.parts.core.registry import Registry
from pretune.store.manifest import Implied, Manifest
from pretune.store.run import Run

_BY_CONTENT = (
    "data",
    "backbone",
    "layout",
    "literal",
    "columns.path",
    "columns.label",
    "columns.split",
    "columns.group",
)
_LIST_BOTH = "To search over both, list them in brackets"


def changed_settings(definition: Definition, stored: Manifest) -> Iterator[str]:
    """Yield the differences that are refused. Data and backbones may have moved, and are judged by content."""
    yield from _changed_code(definition.registry.digests(), stored)
    # The words for a classifier's classes are part of the data's content, and grow with it.
    is_classifier = stored.definition().settings.validation.makes_classifier
    by_content = {*_BY_CONTENT, "plugins", *(["class_names"] if is_classifier else [])}
    before, now = stored.shaping_settings | keyed(stored.parameters), definition.identity()
    for key in now.keys() & SETTINGS.keys() - by_content:
        old, new = before[key], now[key]
        if old == new:
            continue
        is_searched = key == "augment" and (isinstance(old, list) or isinstance(new, list))
        if is_searched and all(each or own_augment(before["data"]) for each in (old, new)):
            continue
        remedy = f". {_LIST_BOTH}" if key == "augment" and not is_searched else ""
        yield f"{key}: was {json.dumps(old)}, is now {json.dumps(new)}{remedy}"


def _changed_code(digests: Digests, stored: Manifest) -> Iterator[str]:
    """Plugins and classes may be added, since the earlier runs had their parts off."""
    for owner in owners(stored.code):
        if owner not in digests:
            yield f"plugins: was run with {in_words(owner)}, which is no longer given"
        elif pieces := changed_pieces(owner, stored.code, digests, is_whole=stored.is_code_whole):
            yield f"plugins: was run with other code for {in_words(owner)}. What has changed: {named_pieces(pieces)}"


def unrecorded_code(digests: Digests, stored: Manifest) -> Iterator[str]:
    """Yield a warning for code that the stored runs may have used in another version, for all that anybody can tell."""
    for owner in [] if stored.is_code_whole else owners(stored.code):
        if used := used_by(owner, digests):
            yield (
                f"An earlier release began this search, and did not record the code that {in_words(owner)} uses: "
                f"{some(used)}. From now on a change to it is refused. If it has changed already, the earlier results "
                "are stale, so start again with a new --out."
            )


def changed_content(new: Manifest, stored: Manifest, of_images: Sequence[str]) -> Iterator[str]:
    """`of_images` says what is known of any change to the data."""

    def change(key: str) -> str:
        now, then = new.settings[key], stored.settings[key]
        return f"{key}: the content of {now} is not what it was " + (f"in {then}" if now != then else "at the start")

    if not stored.has_data_of(new):
        yield change("data")
        yield from (f"data: {line}" for line in of_images)
    weights = stored.encoders
    if "backbone" in stored.parameters | new.parameters:
        weights = stored.backbones | weights
    elif stored.backbone_fingerprint != new.backbone_fingerprint:
        is_renamed = stored.settings["backbone"] != new.settings["backbone"]
        yield change("backbone") + (f". {_LIST_BOTH}" if is_renamed else "")
    for name, fingerprint in weights.items():
        if (new.backbones | new.encoders).get(name, fingerprint) != fingerprint:
            key = "encoders" if name in stored.encoders else "backbone"
            yield f"{key}: the weights of {name} are not those that this search has used"


def continuation(stored: Manifest, new: Manifest) -> Manifest:
    """Return the manifest to go on with: the new definition, and all that the folder has known before."""
    is_edited = new.parameters != stored.parameters
    is_published = stored.provenance.published_backbone and new.provenance.published_backbone
    departures = [*dict.fromkeys([*stored.provenance.departures, *new.provenance.departures])]
    provenance = replace(stored.provenance, published_backbone=is_published, departures=departures)
    # Data that has moved keeps the names that its results were stored under.
    by_name = zip(stored.datasets, new.fingerprints.values(), strict=True)
    return replace(
        new,
        search_id=stored.search_id,
        begun_by=stored.begun_by,
        spaces=[*stored.spaces, *(new.spaces if is_edited else [])],
        leaders=stored.leaders,
        unvaried=_formerly_fixed(stored, new) | stored.unvaried,
        implied=stored.implied,
        unstated_basis=stored.unstated_basis,
        datasets=stored.datasets,
        fingerprints={name: stored.fingerprints.get(name, {}) | own for name, own in by_name},
        joint_fingerprints={draw: each for draw, each in stored.joint_fingerprints.items() if draw not in new.draws},
        backbones=stored.backbones | new.backbones,
        encoders=stored.encoders | new.encoders,
        versions=stored.versions,
        provenance=provenance if is_edited else stored.provenance,
        redrawn=stored.redrawn if new.redrawn is None else new.redrawn,
        round=stored.round,
    )


def with_implied(manifest: Manifest, runs: list[Run], registry: Registry) -> Manifest:
    """Record what some runs lack: their basis, or newer parameters, whose default is to do without them."""
    implied = [*manifest.implied]
    for run in (manifest.completed(run) for run in runs if run.role != "probe"):
        complete = registry.configure(run.params)
        for name in (name for name in complete if name not in run.params):
            when = {each: complete.get(each) for each in ("method", *registry.parameters[name].when.reads)}
            if (found := Implied(name, complete[name], when)) not in implied:
                implied.append(found)
    basis = {} if all(run.basis for run in runs) else manifest.unstated_basis or manifest.facts
    return replace(manifest, implied=implied, unstated_basis=basis)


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
    if isinstance(data, list) and DIGITS in data:
        return None
    return "none" if data == DIGITS else "reference"
