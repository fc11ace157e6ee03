"""Which changes a search's folder takes: any to the space, and none across which scores would not compare."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pretune.config.keys import keyed
from pretune.config.settings import CROSS_VALIDATION, DEFAULTS, SETTINGS
from pretune.data.sources import DIGITS
from pretune.errors import some
from pretune.features.variant import VARIED
from pretune.parts.core.digests import Digests
from pretune.parts.core.identities import changed_pieces, in_words, owners, used_by
from pretune.parts.core.part_code import named_pieces
from pretune.runs.records import FORMAT_VERSION, Manifest, SpaceVersion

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


def changed_settings(identity: dict[str, Any], manifest: Manifest) -> Iterator[str]:
    """Yield the differences that are refused. Data and backbones may have moved, and are judged by content."""
    # A setting that is newer than the folder stood at its default.
    stored: dict[str, Any] = DEFAULTS | manifest.identity
    # The words for the classes are part of the data's content, and grow with it.
    by_content = [*_BY_CONTENT, *(["class_names"] if stored["select_on"] == CROSS_VALIDATION else [])]
    yield from _changed_code(identity["plugins"] or {}, manifest)
    for key in identity.keys() & SETTINGS.keys() - {*by_content, "plugins"}:
        old, new = stored[key], identity[key]
        if old == new:
            continue
        is_searched = key == "augment" and _is_choice(old, new)
        if is_searched and all(each or own_augment(stored["data"]) for each in (old, new)):
            continue
        remedy = f". {_LIST_BOTH}" if key == "augment" and not is_searched else ""
        yield f"{key}: was {json.dumps(old)}, is now {json.dumps(new)}{remedy}"


def _changed_code(digests: Digests, manifest: Manifest) -> Iterator[str]:
    """Plugins and classes may be added, since the earlier runs had their parts off."""
    stored = manifest.identity.get("plugins") or {}
    for owner in owners(stored):
        if owner not in digests:
            yield f"plugins: was run with {in_words(owner)}, which is no longer given"
        elif pieces := changed_pieces(owner, stored, digests, is_whole=manifest.knows_used_code):
            yield f"plugins: was run with other code for {in_words(owner)}. What has changed: {named_pieces(pieces)}"


def unrecorded_code(digests: Digests, manifest: Manifest) -> Iterator[str]:
    """Yield a warning for code that the stored runs may have used in another version, for all that anybody can tell."""
    for owner in [] if manifest.knows_used_code else owners(manifest.identity.get("plugins") or {}):
        if used := used_by(owner, digests):
            yield (
                f"An earlier release began this search, and did not record the code that {in_words(owner)} uses: "
                f"{some(used)}. From now on a change to it is refused. If it has changed already, the earlier results "
                "are stale, so start again with a new --out."
            )


def changed_content(new: Manifest, stored: Manifest, of_images: Sequence[str]) -> Iterator[str]:
    """`of_images` says what is known of any change to the data."""

    def change(key: str) -> str:
        now, then = new.identity[key], stored.identity[key]
        return f"{key}: the content of {now} is not what it was " + (f"in {then}" if now != then else "at the start")

    if not stored.has_data_of(new):
        yield change("data")
        yield from (f"data: {line}" for line in of_images)
    if not _is_choice(stored.identity["backbone"], new.identity["backbone"]):
        if stored.backbone_fingerprint != new.backbone_fingerprint:
            is_renamed = stored.identity["backbone"] != new.identity["backbone"]
            yield change("backbone") + (f". {_LIST_BOTH}" if is_renamed else "")
        return
    for name, fingerprint in stored.known_backbones.items():
        if new.backbones.get(name, fingerprint) != fingerprint:
            yield f"backbone: the weights of {name} are not those that this search has used"


def continuation(stored: Manifest, new: Manifest) -> Manifest:
    """Return the manifest to go on with, which has one more version of the space if that has changed."""
    kept = {key: value for key, value in stored.identity.items() if key in SETTINGS}
    is_edited = new.parameters != stored.parameters
    added = [SpaceVersion(new.parameters, new.spaces[0].began)] if is_edited else []
    is_published = stored.provenance.published_backbone and new.provenance.published_backbone
    departures = [*dict.fromkeys([*stored.provenance.departures, *new.provenance.departures])]
    provenance = replace(stored.provenance, published_backbone=is_published, departures=departures)
    return replace(
        stored,
        identity=kept | {"plugins": new.identity["plugins"]} | keyed(new.parameters),
        provenance=provenance if is_edited else stored.provenance,
        draws=stored.draws | new.draws,
        latest=new.latest,
        planned=new.planned,
        redrawn=stored.redrawn if new.redrawn is None else new.redrawn,
        spaces=[*stored.space_versions, *added],
        backbones=stored.known_backbones | new.backbones,
        unvaried=_formerly_fixed(stored, new) | stored.unvaried,
        defaults=new.defaults,
        module_folders=new.module_folders,
        format_version=FORMAT_VERSION,
    )


def space_changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Say how the `parameters` of two versions differ."""

    def shown(value: Any) -> str:
        return "unset" if value is None else json.dumps(value, ensure_ascii=False)

    changed = (name for name in old | new if old.get(name) != new.get(name))
    return [f"{name} was {shown(old.get(name))} and is now {shown(new.get(name))}" for name in changed]


def _formerly_fixed(stored: Manifest, new: Manifest) -> dict[str, Any]:
    before = {"backbone": stored.identity["backbone"], "augment": stored.identity.get("augment")}
    before["augment"] = before["augment"] or own_augment(stored.identity["data"])
    return {name: before[name] for name in VARIED if name in new.parameters and name not in stored.parameters}


def own_augment(data: str | list[str]) -> str | None:
    """Return what an unset `augment` means, if it means the same for all the data sets."""
    if isinstance(data, list) and DIGITS in data:
        return None
    return "none" if data == DIGITS else "reference"


def _is_choice(*values: Any) -> bool:
    return any(isinstance(value, list) for value in values)
