"""Which search a command means: one that a folder already holds goes on as it began, in whatever release."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pretune.config.editions import EDITION
from pretune.config.space import Choice
from pretune.config.spec import Spec, earlier_specs, load_spec
from pretune.errors import InputError
from pretune.features.variant import VARIED
from pretune.kinds import spell
from pretune.parts.core.parameter import Params
from pretune.parts.core.part import Part
from pretune.paths import user_path
from pretune.runs.decision.confirmation import seeds_begun
from pretune.runs.editing import own_augment, unrecorded_code
from pretune.runs.folder import SearchFolder
from pretune.runs.records import UNSTATED_SETTINGS, Manifest, Record
from pretune.runs.storage import Storage


def find_search(
    space: str | Path,
    overrides: Mapping[str, object],
    outs: Sequence[Path],
    *,
    in_storage: bool = True,
    parts: Sequence[type[Part]] = (),
) -> tuple[Spec, Path]:
    """Return the search and its folder: the first of `outs` that holds one, or without any, of the default folders."""
    earlier = earlier_specs(space, overrides, parts=parts)
    try:
        current = load_spec(space, overrides, parts=parts)
    except InputError:  # a command that suits only an earlier definition still resumes its search
        if begun := _begun(earlier, outs, in_storage):
            return begun
        raise
    return _begun([current, *earlier], outs, in_storage) or (current, outs[0] if outs else current.default_folder())


def continuing(spec: Spec, manifest: Manifest, records: list[Record]) -> Spec:
    """Keep the folder's edition, and the extent of any confirmation that it has begun.

    A backbone or an augmentation that has been a choice stays one, if only of one value, since runs differ in it.
    """
    settings = replace(spec.settings, confirm_seeds=max(spec.settings.confirm_seeds, seeds_begun(records)))
    if not settings.confirm:
        settings = replace(settings, confirm_top=manifest.latest.get("confirm.top", settings.confirm_top))
    lone = {name: getattr(settings, name) for name in VARIED if name in manifest.parameters}
    if "augment" in lone:
        lone["augment"] = lone["augment"] or own_augment(settings.data)
    choices = {name: Choice((value,)) for name, value in lone.items() if value}
    space = replace(spec.space, searched=choices | spec.space.searched, once_given=manifest.once_given)
    return replace(spec, settings=settings, space=space, edition=manifest.edition)


def left_behind(spec: Spec, manifest: Manifest, records: list[Record]) -> list[Params]:
    """Return the configurations that may have to run again, though an edit may have taken them out of the space."""
    runs = (run for run in records if run.state == "running" or (run.role, run.state) == ("trial", "complete"))
    return [spec.registry.configure(run.params) for run in runs if run.space < len(manifest.space_versions)]


def storage_of(spec: Spec, folder: SearchFolder) -> Storage | None:
    place = spec.settings.storage
    return Storage(place, folder) if place and Path(place) != folder.path.parent else None


def stored_manifest(folder: SearchFolder, storage: Storage | None) -> Manifest | None:
    """Return the folder's own, unless it has none, or the search has since been edited on another machine."""
    ours, theirs = folder.manifest(), storage.manifest() if storage else None
    return theirs if theirs and (not ours or ours.is_behind(theirs)) else ours


def _begun(specs: list[Spec], outs: Sequence[Path], in_storage: bool) -> tuple[Spec, Path] | None:
    for spec in specs:
        for path in outs or [spec.default_folder()]:
            folder = SearchFolder(user_path(path))
            manifest = stored_manifest(folder, storage_of(spec, folder) if in_storage else None)
            if manifest and manifest.edition == spec.edition:
                latest = SearchFolder.latest(folder.path).manifest() or manifest
                spec = _with_doubts(_with_stored_values(spec, latest, path), latest)
                return (spec if spec.edition == EDITION else _announced(spec, path)), path
    return None


def _with_stored_values(spec: Spec, manifest: Manifest, path: Path) -> Spec:
    """A search goes on splitting and reading its images as it began to, whatever the defaults are today."""
    stored = {key: manifest.latest[key] for key in UNSTATED_SETTINGS if key not in spec.given}
    if not (kept := {key: value for key, value in stored.items() if value != getattr(spec.settings, key)}):
        return spec
    values = ", ".join(f"{key}: {spell(value)}" for key, value in kept.items())
    note = f"{path} keeps the settings that it began with ({values}). For today's defaults, give a new --out."
    if "near_copies" in kept:
        note += " If its data has near-copies, they flatter its scores."
    return replace(spec, settings=replace(spec.settings, **kept), notes=[note, *spec.notes])


def _with_doubts(spec: Spec, manifest: Manifest) -> Spec:
    doubts = [*unrecorded_code(spec.registry.digests(), manifest)]
    return replace(spec, notes=[*doubts, *spec.notes], warnings=[*doubts, *spec.warnings])


def _announced(spec: Spec, path: Path) -> Spec:
    note = (
        f"{path} was begun by an earlier release, and goes on with that release's definition of any shipped space, "
        f"here on {spec.settings.backbone}. To start again with today's, give a new --out."
    )
    return replace(spec, notes=[note, *spec.notes], warnings=[note, *spec.warnings])
