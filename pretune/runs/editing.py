"""Which changes a search's folder takes: any to the space, and none across which scores would not compare."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pretune.config.keys import keyed
from pretune.config.settings import CROSS_VALIDATION, DEFAULTS, SETTINGS
from pretune.data.sources import DIGITS
from pretune.features.variant import VARIED
from pretune.runs.records import FORMAT_VERSION, Manifest, SpaceVersion

_BY_CONTENT = ("data", "backbone", "layout", "columns.path", "columns.label", "columns.split", "columns.group")
_LIST_BOTH = "To search over both, list them in brackets"


def changed_settings(identity: dict[str, Any], manifest: Manifest) -> Iterator[str]:
    """Yield the differences that are refused. Data and backbones may have moved, and are judged by content."""
    # A setting that is newer than the folder stood at its default.
    stored: dict[str, Any] = DEFAULTS | manifest.identity
    # The words for the classes are part of the data's content, and grow with it.
    by_content = [*_BY_CONTENT, *(["class_names"] if stored["select_on"] == CROSS_VALIDATION else [])]
    for key in identity.keys() & SETTINGS.keys() - {*by_content}:
        old, new = stored[key], identity[key]
        if old == new or (key == "plugins" and (old or {}).items() <= (new or {}).items()):
            continue
        is_searched = key == "augment" and _is_choice(old, new)
        if is_searched and all(each or own_augment(stored["data"]) for each in (old, new)):
            continue
        remedy = f". {_LIST_BOTH}" if key == "augment" and not is_searched else ""
        yield f"{key}: was {json.dumps(old)}, is now {json.dumps(new)}{remedy}"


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
