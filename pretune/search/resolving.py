"""Which search a command means, and in which folder. Nothing here imports torch."""

import glob
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pretune import migrate
from pretune.config.definition import Definition
from pretune.config.keys import keyed
from pretune.config.request import Request, Stored
from pretune.config.settings import SETTINGS
from pretune.decision.plan import planned_trials
from pretune.decision.reuse import Donors
from pretune.decision.search import Search
from pretune.decision.tally import Tally, tally_of
from pretune.errors import InputError, bullets, some
from pretune.kinds import spell
from pretune.parts.core.identities import PASSED, in_words, owners
from pretune.parts.core.part import Part
from pretune.paths import user_path
from pretune.store.folder import MANIFEST_FILE, SearchFolder
from pretune.store.following import stored_names, unrecorded_code
from pretune.store.manifest import Manifest
from pretune.store.remote import Place
from pretune.version import __version__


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
    that search, since the shipped files and the defaults may have changed under the command. A `space`
    that is a search's folder gives that search's definition.
    """
    if space is None and out is None:
        raise InputError("Give a search file with --space, or the folder of a search to go on with, with --out.")
    if space is not None and (original := SearchFolder.latest(user_path(space)).manifest()):
        return _repeating(user_path(space), original, Request(None, overrides, parts=parts), out)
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


def _repeating(folder: Path, original: Manifest, request: Request, out: Path | None) -> tuple[Definition, Path]:
    """Return a search's definition with the code and the precisions that it had, and without its other folders."""
    if out is None or user_path(out) == folder:
        raise InputError(
            f"{folder} is a search. To repeat it, name a new --out. To go on with it, give it as --out alone."
        )
    _check_parts(request, folder, original)
    precisions = {"precision": original.provenance.precision, "image_precision": original.provenance.image_precision}
    settings = original.settings | precisions | dict.fromkeys(["reuse", "storage", "time_limit"])
    stored = replace(original, settings=settings).definition()
    definition = request.resolved(Stored(stored, str(folder / MANIFEST_FILE), original.plugin_copies, is_repeated=True))
    if names := [plugin.name for plugin in definition.registry.plugins]:
        definition = definition.noting([f"This runs the plugins of {folder}: {some(names)}."], warns=False)
    names_there = stored_names(original, definition.settings.sources)
    return replace(definition, stored_names=names_there, repeated=original.fingerprints), out


def fresh_tally(definition: Definition, out: Path) -> Tally:
    """Count what a new search would do, without its data or its model."""
    manifest = Manifest.of(definition)
    manifest = replace(manifest, baselines=manifest.defaults if definition.settings.runs_presets else [])
    search = Search(SearchFolder(out), manifest, [], registry=definition.registry)
    search = search.with_manifest(replace(manifest, planned=planned_trials(search)))
    return tally_of(search, Donors(search))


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
    if not folder.exists() and (smaller := _smaller_grid(definition, folder.parent)):
        return smaller
    if not (definition.shipped or definition.settings.protocol) or folder.exists():
        return folder
    siblings = sorted(folder.parent.glob(f"{glob.escape(definition.folder_prefix)}*"))
    found = [path for path in siblings if _may_have_been_meant(path, definition)]
    if found[1:]:
        listed = bullets([*map(str, found)])
        raise InputError(f"This command may mean any of these searches. Name one, or a new one, with --out:{listed}")
    return found[0] if found else folder


def _smaller_grid(definition: Definition, runs: Path) -> Path | None:
    """Return the largest that lacks only some seeds, shots or data sets."""
    settings, found = definition.settings, []
    for path in sorted(runs.glob("*")) if settings.sampler == "grid" and settings.can_grow else ():
        with suppress(InputError):
            manifest = SearchFolder(path).manifest()
            if not manifest or manifest.name != definition.name:
                continue
            earlier, stored = manifest.definition().settings, manifest.shaping_settings | keyed(manifest.parameters)
            differing = {
                key
                for key, value in (dict.fromkeys(stored) | definition.identity()).items()
                if stored.get(key) != value
            }
            is_within = {*earlier.draws} <= {*settings.draws} and {*earlier.sources} <= {*settings.sources}
            if is_within and differing <= {"data", "seed", "seeds", "shots", "plugins"}:
                found.append((len(earlier.draws) * len(earlier.sources), path))
    return max(found)[1] if found else None


def _may_have_been_meant(path: Path, definition: Definition) -> bool:
    with suppress(InputError):
        if manifest := SearchFolder(path).manifest():
            stored = manifest.shaping_settings | keyed(manifest.parameters)
            return migrate.may_have_been_meant(manifest.begun_by, stored, definition.identity(), definition.shipped)
    return False
