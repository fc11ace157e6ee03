"""A search as the user specified it, validated whole before anything starts."""

import hashlib
import json
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pretune.backbone.names import LOCAL
from pretune.config.descriptions import Descriptions
from pretune.config.editions import EDITION
from pretune.config.keys import PARAMETER_PREFIX, RESERVED, apart_from, as_setting, key_of, keyed
from pretune.config.layers import Entry, Layer, file_layers, find_search_file, override_layers
from pretune.config.reconciling import Reconciler
from pretune.config.settings import S3, SETTINGS, Settings, defaults_in
from pretune.config.space import Choice, Dimension, Range, Space
from pretune.config.values import read_configurations, read_parameter, read_setting
from pretune.data.sources import find_source, is_path
from pretune.errors import InputError, bullets
from pretune.features.variant import VARIED
from pretune.kinds import SettingValue
from pretune.parts.core.admission import name_taken
from pretune.parts.core.identities import owners
from pretune.parts.core.part import Part
from pretune.parts.core.registry import BUILT_IN, Registry
from pretune.parts.descriptions import USUAL_WEIGHT
from pretune.parts.schedule import WARM_UP_RATE
from pretune.paths import user_path, with_slashes

RUNS = Path("runs")

_ONLY_WARM_UP = f"With epochs: 1, all of training is the warm-up, at a rate of {WARM_UP_RATE:g}. Give 2 or more."

_Values = dict[str, Any]


@dataclass(frozen=True)
class Spec:
    """A search's settings and its space."""

    name: str
    settings: Settings
    space: Space
    notes: list[str]
    given: frozenset[str]
    """The settings that were not left to their defaults."""
    searching: bool
    edition: int = EDITION
    warnings: Sequence[str] = ()
    """Those of the notes that a Python program hears too: the search is not what it may seem to be."""
    descriptions: Descriptions | None = None
    """What the file of that setting holds."""

    @property
    def registry(self) -> Registry:
        return self.space.registry

    @property
    def backbones(self) -> list[str]:
        choice = self.space.searched.get("backbone")
        return [*map(str, choice.values)] if isinstance(choice, Choice) else [self.settings.backbone]

    def as_document(self) -> dict[str, Any]:
        return document_of(self.settings, self.space)

    def identity(self) -> dict[str, Any]:
        """Return, by key, all that shapes the results."""
        return self.shaping_settings() | keyed(self.space.as_document())

    def shaping_settings(self) -> dict[str, Any]:
        shaping = {key: getattr(self.settings, each.attribute) for key, each in SETTINGS.items() if each.shapes_results}
        shaping["plugins"] = self.registry.digests() or None
        shaping["descriptions"] = self.descriptions and self.descriptions.digest
        return shaping

    def default_folder(self) -> Path:
        """Return a folder that is the same for the same search, however many trials are asked for."""
        # Without the defaults, so that a release that adds a setting still finds the folder.
        defaults = defaults_in(self.edition)
        changed = {key: value for key, value in self.shaping_settings().items() if value != defaults.get(key)}
        chosen = apart_from(self.registry.parameters, changed) | self.space.as_document()
        if "plugins" in chosen:  # by name alone, so that a changed file meets its folder and is refused
            chosen["plugins"] = owners(chosen["plugins"])
        digest = hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:6]
        parts = (
            self.name,
            "+".join(Path(data).stem for data in self.settings.sources),
            Path(self.settings.backbone).name,
            digest,
        )
        return RUNS / "-".join(re.sub(r"[^\w.]+", "-", part)[:40] for part in parts)


def document_of(settings: Settings, space: Space) -> dict[str, Any]:
    """Return a search file that gives the same search, with every setting spelled out."""
    document: dict[str, Any] = {}
    for key, setting in SETTINGS.items():
        group, _, inner = key.partition(".")
        value = getattr(settings, setting.attribute)
        if value is None or document.get(group) is False or key in space.searched:
            continue
        if inner and not isinstance(document.get(group), dict):
            document[group] = {}
        document[group] = {**document[group], inner: value} if inner else value
    return {**document, "parameters": space.as_document()}


def load_spec(
    space: str | Path | None,
    overrides: Mapping[str, object],
    *,
    searching: bool = True,
    here: bool = True,
    edition: int = EDITION,
    parts: Sequence[type[Part]] = (),
) -> Spec:
    """Read a search file, if any, with overrides on top. Raise `InputError` with every problem found.

    Unless the search is to run `here`, its data and its backbone need not exist on this machine.
    """
    problems: list[str] = []
    notes: list[str] = []
    path = None if space is None else find_search_file(str(space))
    # Plugins declare parameters, so the files are read once to find them and again to be understood.
    registry = _registry_for(_layers(path, overrides, edition, BUILT_IN, []), parts)
    layers = _layers(path, overrides, edition, registry, problems)
    for name in overrides:
        if name in registry.parameters and name in SETTINGS:
            notes.append(f"{name} is taken as your own parameter. For the setting, write {as_setting(name)}.")

    # `stages[n]` holds the values in force once layer n is applied.
    stages: list[_Values] = []
    origins: dict[str, tuple[int, Entry]] = {}
    misread: set[str] = set()
    for number, layer in enumerate(layers):
        stages.append(_apply(layer, stages[-1] if stages else {}, registry, problems, misread, here))
        origins |= {entry.key: (number, entry) for entry in layer}
    values = dict(stages[-1])
    if not searching and "enqueue" in values:
        values |= _first_enqueued(values, origins, registry)
    descriptions = None if misread else _read_descriptions(values, origins, registry, problems)

    warms_up_only = {params.get("epochs") for params in _space_of(values, registry).corners()} - {None} == {1}
    warnings = [_ONLY_WARM_UP] if warms_up_only else []
    for name in _space_of(values, registry).idle():
        number, entry = origins[key_of(name)]
        needs = registry.parameters[name].when
        if warms_up_only and "epochs" in needs.reads:
            notes.append(f"{name} is dropped: it needs {needs.text}.")
            if edition > 1:  # before, it was part of the search's identity
                del values[entry.key]
            continue
        if searching and name == "template" and isinstance(values[name], str):
            if any(params.get("ensemble") for params in _space_of(values, registry).corners()):
                notes.append("template serves only the zero-shot baseline. For the teacher too, set ensemble: false.")
            continue  # the zero-shot baseline uses it
        if name not in _space_of(stages[number], registry).idle():
            notes.append(f"{name} is dropped: it needs {needs.text}.")
        elif not misread & {"method", *map(key_of, needs.reads)}:
            problems.append(
                f"{entry.where}: {name}: it can never apply, since it needs {needs.text}. Set that, or remove it."
            )
        del values[entry.key]
    for key, value in values.items():
        if (here or key not in ("data", "backbone")) and (problem := _value_problem(key, value, searching)):
            problems.append(f"{origins[key][1].where}: {key}: {problem}")
    chosen = frozenset(SETTINGS[key].attribute for key in values if key in SETTINGS)
    if not misread:
        reconciler = Reconciler(values, origins, _space_of(values, registry))
        reconciler.for_search() if searching else reconciler.for_training()
        problems += reconciler.problems
        notes += reconciler.notes
        warnings += reconciler.warnings

    if problems:
        count = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
        raise InputError(f"{count} with the settings:{bullets(problems)}")
    settled = defaults_in(edition) | values
    given: dict[str, Any] = {setting.attribute: settled[key] for key, setting in SETTINGS.items()}
    name = path.stem if path else "train"
    notes = [*warnings, *notes]
    settings = Settings(**given | _space_of(values, registry).first_variant)
    return Spec(name, settings, _space_of(values, registry), notes, chosen, searching, edition, warnings, descriptions)


def earlier_specs(
    space: str | Path, overrides: Mapping[str, object], *, here: bool = True, parts: Sequence[type[Part]] = ()
) -> list[Spec]:
    """Return what the same command meant in each earlier edition in which it was valid, the latest first."""
    specs = []
    for edition in range(EDITION - 1, 0, -1):
        with suppress(InputError):
            specs.append(load_spec(space, overrides, here=here, edition=edition, parts=parts))
    return specs


def _layers(
    path: Path | None, overrides: Mapping[str, object], edition: int, registry: Registry, problems: list[str]
) -> list[Layer]:
    of_files = file_layers(path, edition, registry, problems) if path else []
    return [*of_files, *override_layers(overrides, registry, problems)]


def _registry_for(layers: list[Layer], parts: Sequence[type[Part]]) -> Registry:
    entries = [entry for layer in layers for entry in layer if entry.key == "plugins"][-1:]
    paths = dict.fromkeys(_apply(entries, {}, BUILT_IN, [], set(), here=True).get("plugins", []))
    try:
        registry = Registry.of_files([*map(Path, paths)], parts)
        for name in registry.parameters:
            if name in RESERVED:
                raise name_taken(name, "a setting")
    except InputError as error:
        sources = [f"{entries[0].where}: plugins"] if paths else []
        sources += ["parts"] if parts else []
        raise InputError(f"{' or '.join(sources)}: {error}") from error
    return registry


def _first_enqueued(values: _Values, origins: Mapping[str, tuple[int, Entry]], registry: Registry) -> _Values:
    """For `train`, fix what is searched as in the first enqueued configuration that idles no value given later."""
    later = {key for key in values if origins[key][0] > origins["enqueue"][0]}
    for given in values["enqueue"]:
        fixed = {key: value for key, value in keyed(given).items() if isinstance(values.get(key), Choice | Range)}
        if later.isdisjoint(map(key_of, _space_of(values | fixed, registry).idle())):
            return fixed
    return {}


def _read_descriptions(
    values: _Values, origins: Mapping[str, tuple[int, Entry]], registry: Registry, problems: list[str]
) -> Descriptions | None:
    """Giving them also gives their weight its usual value."""
    if "descriptions" not in values:
        if values.get("description_weight"):
            where = origins["description_weight"][1].where
            problems.append(f"{where}: description_weight: there is nothing to weigh. Set descriptions, or remove it.")
        return None
    where = origins["descriptions"][1].where
    if "description_weight" not in values:
        if "description_weight" in _space_of(values | {"description_weight": USUAL_WEIGHT}, registry).idle():
            needs = registry.parameters["description_weight"].when.text
            problems.append(f"{where}: descriptions: nothing would read them. They need {needs}.")
        else:
            values["description_weight"] = USUAL_WEIGHT
    try:
        return Descriptions.read(Path(values["descriptions"]))
    except InputError as error:
        problems.append(f"{where}: descriptions: {error}")
        return None


def _apply(
    layer: Layer, before: _Values, registry: Registry, problems: list[str], misread: set[str], here: bool
) -> _Values:
    values = dict(before)
    for entry in layer:
        values.pop(entry.key, None)
        if entry.node.value is None:
            continue
        try:
            if entry.key not in SETTINGS:
                parameter = registry.parameters[entry.key.removeprefix(PARAMETER_PREFIX)]
                values[entry.key] = read_parameter(entry.node, parameter.kind)
            elif entry.key == "enqueue":
                values[entry.key] = _read_enqueued(entry, registry, here)
            elif entry.key in VARIED and isinstance(entry.node.value, list):
                values[entry.key] = _read_variants(entry, here)
            else:
                values[entry.key] = _anchored(entry, read_setting(entry.node, SETTINGS[entry.key].kind), here)
        except InputError as error:
            problems.append(f"{entry.where}: {entry.key}: {error}")
            misread.add(entry.key)
    return values


def _read_enqueued(entry: Entry, registry: Registry, here: bool) -> list[_Values]:
    kinds = {name: each.kind for name, each in registry.parameters.items()}
    configurations: list[_Values] = read_configurations(entry.node, kinds | {key: SETTINGS[key].kind for key in VARIED})
    for given in configurations:
        if "backbone" in given:
            given["backbone"] = _anchored(replace(entry, key="backbone"), given["backbone"], here)
    return configurations


def _read_variants(entry: Entry, here: bool) -> Choice:
    typed = read_parameter(entry.node, SETTINGS[entry.key].kind)
    assert isinstance(typed, Choice)
    return Choice(tuple(dict.fromkeys(str(_anchored(entry, value, here)) for value in typed.values)))


def _anchored(entry: Entry, value: SettingValue, here: bool) -> SettingValue:
    """Make a path absolute: from its search file's folder if it exists there, else from the working folder."""
    if entry.key == "plugins" and isinstance(value, list):
        return [_absolute(str(typed), entry.folder) for typed in value]
    if entry.key == "descriptions":
        return _absolute(str(value), entry.folder)
    if entry.key == "data" and isinstance(value, list):
        sources = [*dict.fromkeys(str(_anchored(entry, str(typed), here)) for typed in value)]
        return sources if sources[1:] else sources[0]
    if not here and _only_the_head_can_resolve(str(value).removeprefix(LOCAL)):
        return value
    if entry.key == "storage" and not str(value).startswith(S3):
        return _absolute(str(value), entry.folder)
    prefix = LOCAL if entry.key == "backbone" else ""
    if not (_is_data_path(entry.key, value) or (entry.key == "backbone" and str(value).startswith(LOCAL))):
        return value
    return prefix + _absolute(str(value).removeprefix(prefix), entry.folder)


def _only_the_head_can_resolve(path: str) -> bool:
    """Windows would put a drive before /home, and macOS would follow its own link of that name."""
    return path.startswith("~") or (path.startswith("/") and sys.platform != "linux")


def _absolute(written: str, folder: Path | None) -> str:
    typed = with_slashes(written, folder)
    if re.search(r"[\x00-\x1f]", typed):
        raise InputError(f"got {typed!r}: in double quotes a backslash starts an escape. Use / or single quotes.")
    return str(user_path(folder / typed if folder and (folder / typed).exists() else typed))


def _is_data_path(key: str, value: SettingValue) -> bool:
    return key == "data" and is_path(str(value))


def _value_problem(key: str, value: SettingValue | Dimension, searching: bool) -> str | None:
    if key == "backbone" and isinstance(value, Choice) and searching:
        value = [*value.values]
    if isinstance(value, Choice | Range):
        return None if searching else f"train runs one configuration. Fix it with --set {key}=VALUE, or use search."
    if key in ("data", "backbone") and isinstance(value, list):
        return " Also: ".join(filter(None, (_value_problem(key, str(each), searching) for each in value))) or None
    if key == "resources.gpu" and isinstance(value, float) and value and not 0.01 <= value <= 1:
        return f"got {value}, but a trial uses one GPU at most. Give a share from 0.01 to 1, or 0 for none."
    if key == "backbone" and str(value).startswith(LOCAL) and not Path(str(value).removeprefix(LOCAL)).is_dir():
        return f"there is no folder {str(value).removeprefix(LOCAL)}. Give the checkpoint's folder."
    # A benchmark's name is valid even on a machine that does not hold its images.
    if _is_data_path(key, value):
        try:
            find_source(str(value))
        except InputError as error:
            return str(error)
    return None


def _space_of(values: _Values, registry: Registry) -> Space:
    given = {name: values[name] for name in VARIED if isinstance(values.get(name), Choice)}
    given |= {name: values[key_of(name)] for name in registry.parameters if key_of(name) in values}
    return Space(
        {name: value for name, value in given.items() if not isinstance(value, Choice | Range)},
        {name: value for name, value in given.items() if isinstance(value, Choice | Range)},
        registry,
    )
