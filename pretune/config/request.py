"""From a search file and flags to a definition, which is validated whole before anything starts."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pretune.backbone.names import LOCAL
from pretune.config.definition import Definition, Descriptions
from pretune.config.keys import PARAMETER_PREFIX, RESERVED, as_setting, key_of, keyed
from pretune.config.layers import (
    Entry,
    Layer,
    file_layers,
    find_search_file,
    override_layers,
    read_configurations,
    read_parameter,
    read_setting,
    stored_layer,
)
from pretune.config.reconciling import Reconciler, TableReconciler
from pretune.config.rows import read_published, read_rows
from pretune.config.settings import DEFAULTS, EXPERIMENT_VARIABLE, RETIRED, S3, SETTINGS, Settings
from pretune.config.space import Choice, Dimension, Range, Space
from pretune.data.sources import find_source, is_path
from pretune.errors import InputError, bullets
from pretune.features.needs import VARIED
from pretune.kinds import SettingValue
from pretune.parts.core.admission import name_taken
from pretune.parts.core.parameter import WITH_SHOTS
from pretune.parts.core.part import Part
from pretune.parts.core.plugins import Plugin
from pretune.parts.core.registry import BUILT_IN, Registry
from pretune.parts.descriptions import USUAL_WEIGHT
from pretune.parts.schedule import WARM_UP_RATE
from pretune.paths import user_path, with_slashes

_ONLY_WARM_UP = f"With epochs: 1, all of training is the warm-up, at a rate of {WARM_UP_RATE:g}. Give 2 or more."

_Values = dict[str, Any]


@dataclass(frozen=True)
class Stored:
    """The definition that a folder holds, for a request to build on."""

    definition: Definition
    where: str
    plugins: list[Plugin]
    """Copies, for the files that are gone."""
    is_repeated: bool = False
    """If so, the copies serve even where there are files."""

    def values(self, *, whole: bool) -> _Values:
        """Return all that it gives, or else only the settings that shape results, and where those are logged."""
        settings, space = self.definition.settings, self.definition.space
        given = {key: value for key, value in settings.by_key().items() if value != DEFAULTS[key]}
        if not whole:
            return {key: value for key, value in given.items() if SETTINGS[key].shapes_results or key == "experiment"}
        # What it took from folders that are gone is in its own.
        given["reuse"] = [path for path in settings.reuse or [] if Path(path).is_dir()] or None
        if settings.sampler == "grid":  # which counts its own
            given.pop("trials", None)
        return given | keyed(space.as_document())


@dataclass(frozen=True)
class Request:
    """What was typed: a search file, if any, and overrides. However often it is resolved, its plugins run once."""

    space: str | Path | None
    overrides: Mapping[str, object]
    searching: bool = True
    here: bool = True
    """If not, its data and its backbone need not exist on this machine."""
    parts: Sequence[type[Part]] = ()
    _registries: dict[tuple[str, ...], Registry] = field(default_factory=dict)

    def resolved(self, stored: Stored | None = None) -> Definition:
        """Raise `InputError` with every problem found.

        A `stored` definition takes the place of any shipped file. Beneath the user's own, it gives only its settings.
        """
        # Plugins declare parameters, so the files are read once to find them and again to be understood.
        registry = self._registry(self._layers(stored, BUILT_IN, []), stored)
        found = _Resolution(registry, searching=self.searching, here=self.here)
        for name in self.overrides:
            if name in registry.parameters and name in SETTINGS:
                found.notes.append(f"{name} is taken as your own parameter. For the setting, write {as_setting(name)}.")
        found.apply(self._layers(stored, registry, found.problems))
        name = self._path.stem if self._path else stored.definition.name if stored else "train"
        return found.definition(name, stored)

    @cached_property
    def _path(self) -> Path | None:
        return None if self.space is None else find_search_file(str(self.space))

    def _layers(self, stored: Stored | None, registry: Registry, problems: list[str]) -> list[Layer]:
        layers = file_layers(self._path, registry, problems) if self._path else []
        if stored:
            own = [[entry for entry in layer if not entry.is_shipped] for layer in layers]
            values = stored.values(whole=not self._path or own != layers)
            if self._path:  # it belongs to one start, and this command says what it wants
                values.pop("time_limit", None)
            layers = [stored_layer(values, stored.where, registry, problems), *own]
        return [*layers, *override_layers(self.overrides, registry, problems)]

    def _registry(self, layers: list[Layer], stored: Stored | None) -> Registry:
        entries = [entry for layer in layers for entry in layer if entry.key == "plugins"][-1:]
        paths = tuple(dict.fromkeys(_apply(entries, {}, BUILT_IN, [], set(), here=True).get("plugins", [])))
        try:
            if paths not in self._registries:
                copies = stored.plugins if stored else []
                self._registries[paths] = Registry.of_files(
                    [*map(Path, paths)], self.parts, copies, only_copies=bool(stored and stored.is_repeated)
                )
            for name in RESERVED & self._registries[paths].parameters.keys():
                raise name_taken(name, "a setting")
        except InputError as error:
            sources = [f"{entries[0].where}: plugins"] if paths else []
            sources += ["parts"] if self.parts else []
            raise InputError(f"{' or '.join(sources)}: {error}") from error
        return self._registries[paths]


def load_definition(
    space: str | Path | None,
    overrides: Mapping[str, object],
    *,
    searching: bool = True,
    here: bool = True,
    parts: Sequence[type[Part]] = (),
) -> Definition:
    """Resolve a request that builds on no folder."""
    return Request(space, overrides, searching, here, parts).resolved()


class _Resolution:
    """The values that some layers come to, and all that is wrong with them."""

    def __init__(self, registry: Registry, *, searching: bool, here: bool) -> None:
        self._registry, self._searching, self._here = registry, searching, here
        self.problems: list[str] = []
        self.notes: list[str] = []
        self._warnings: list[str] = []
        self._values: _Values = {}
        self._stages: list[_Values] = []
        """The values in force once each layer is applied."""
        self._origins: dict[str, tuple[int, Entry]] = {}
        self._misread: set[str] = set()

    def apply(self, layers: list[Layer]) -> None:
        for number, whole in enumerate(layers):
            layer = [entry for entry in whole if entry.key not in RETIRED]
            self.notes += [
                f"{entry.key} is ignored: pretune no longer has it." for entry in whole if entry not in layer
            ]
            self._values = _apply(layer, self._values, self._registry, self.problems, self._misread, self._here)
            self._stages.append(dict(self._values))
            self._origins |= {entry.key: (number, entry) for entry in layer}
        if not self._searching and "portfolio" in self._values:
            self._take_first_of_portfolio()
        if not self._searching and "enqueue" in self._values:
            self._values |= _first_enqueued(self._values, self._origins, self._registry)

    def _take_first_of_portfolio(self) -> None:
        """For `train`, the first configuration with epochs takes the place of all but what is given later."""
        values, origins, portfolio = self._values, self._origins, self._values.pop("portfolio")
        later = {key for key in values if origins[key][0] > origins["portfolio"][0]}
        first = next((given for given in portfolio if "epochs" in self._registry.configure(given)), portfolio[0])
        for key in [key for key, value in values.items() if isinstance(value, Choice | Range) and key not in later]:
            del values[key]
        for key in keyed(first).keys() - later:
            values[key], origins[key] = keyed(first)[key], origins["portfolio"]

    def definition(self, name: str, stored: Stored | None) -> Definition:
        values, origins = self._values, self._origins
        descriptions = None if self._misread else self._descriptions(stored)
        if not self._misread:
            self._switch_self_training()
        if "rows" not in values.keys() | self._misread:
            self._drop_idle(is_on_stored=stored is not None)
        for key, value in values.items():
            is_checked = self._here or key not in ("data", "backbone", "encoders", "reuse", "unlabelled")
            if is_checked and (problem := _value_problem(key, value, self._searching)):
                self.problems.append(f"{origins[key][1].where}: {key}: {problem}")
        if experiment := os.environ.get(EXPERIMENT_VARIABLE):
            values.setdefault("experiment", experiment)
        given = frozenset(SETTINGS[key].attribute for key in values if key in SETTINGS)
        shipped = frozenset(key for key, (_, entry) in origins.items() if entry.is_shipped)
        if not self._misread:
            self._reconcile()
        if problems := self.problems:
            count = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
            raise InputError(f"{count} with the settings:{bullets(problems)}")
        space, notes = self._space, [*self._warnings, *self.notes]
        settings = Settings.of_keys(values | space.first_variant)
        found = Definition(name, settings, space, notes, given, self._searching, self._warnings, descriptions, shipped)
        for params in filter(self._registry.trains_nothing, (each for own in found.spaces for each in own.corners())):
            raise InputError(
                f"method: {params['method']} trains only the parts that you switch on, and none of those has weights. "
                "Switch one on, or use method: zeroshot."
            )
        return found

    @property
    def _space(self) -> Space:
        return _space_of(self._values, self._registry)

    def _descriptions(self, stored: Stored | None) -> Descriptions | None:
        """Giving them also gives their weight its usual value. Stored ones stand in for a file that is gone."""
        values, registry = self._values, self._registry
        if "descriptions" not in values:
            if values.get("description_weight"):
                self._refuse("description_weight", "there is nothing to weigh. Set descriptions, or remove it.")
            return None
        if "description_weight" not in values:
            idle = _space_of(values | {"description_weight": USUAL_WEIGHT}, registry).idle()
            if "description_weight" in idle and "rows" not in values:
                needs = registry.parameters["description_weight"].when.text
                self._refuse("descriptions", f"nothing would read them. They need {needs}.")
            else:
                values["description_weight"] = registry.preset(values).get("description_weight", USUAL_WEIGHT)
        path = Path(values["descriptions"])
        is_stored = stored and str(path) == stored.definition.settings.descriptions
        if stored and is_stored and stored.definition.descriptions and (stored.is_repeated or not path.exists()):
            return stored.definition.descriptions
        try:
            return Descriptions.read(path)
        except InputError as error:
            self._refuse("descriptions", str(error))
            return None

    def _switch_self_training(self) -> None:
        """Unlabelled images switch it on, and a search that gives them up loses it."""
        values, origins = self._values, self._origins
        if "unlabelled" in values and "self_training" not in values:
            if "self_training" in _space_of(values | {"self_training": True}, self._registry).idle():
                self._refuse("unlabelled", f"nothing would learn from them. They need {WITH_SHOTS.text}.")
            else:
                values["self_training"], origins["self_training"] = True, origins["unlabelled"]
        elif "unlabelled" not in values and values.get("self_training"):
            if not origins["self_training"][1].is_stored:
                self._refuse("self_training", "there is nothing to learn from. Set unlabelled, or remove it.")
            del values["self_training"]

    def _idle(self) -> list[str]:
        used = {name for given in self._values.get("portfolio") or [] for name in self._space.around(given)}
        return [name for name in self._space.idle() if name not in used]

    def _drop_idle(self, *, is_on_stored: bool) -> None:
        """A parameter that a later layer has made idle is dropped. One that was given idle is a mistake."""
        values = self._values
        epochs = (params["epochs"] for params in self._space.corners() if "epochs" in params)
        warms_up_only = next(epochs, None) == 1 and all(each == 1 for each in epochs)
        self._warnings += [_ONLY_WARM_UP] if warms_up_only else []
        for name in self._idle():
            (number, entry), needs = self._origins[key_of(name)], self._registry.parameters[name].when
            if self._searching and name == "template" and isinstance(values[name], str):
                if any(params.get("ensemble") for params in self._space.corners()):
                    self.notes.append(
                        "template serves only the zero-shot baseline. For the teacher too, set ensemble: false."
                    )
                continue  # the zero-shot baseline uses it
            did_apply = name not in _space_of(self._stages[number], self._registry).idle()
            if is_on_stored:  # whose values come from all the layers, the later ones too
                deciding = map(key_of, {"method", *self._space.with_conditions([name])})
                did_apply |= any(self._origins[key][0] > number for key in deciding if key in self._origins)
            if did_apply or entry.is_stored or (warms_up_only and "epochs" in needs.reads):
                self.notes.append(f"{name} is dropped: it needs {needs.text}.")
            elif not self._misread & {"method", *map(key_of, needs.reads)}:
                problem = f"it can never apply, since it needs {needs.text}. Set that, or remove it."
                self.problems.append(f"{entry.where}: {name}: {problem}")
            del values[entry.key]

    def _reconcile(self) -> None:
        reconciler = Reconciler(self._values, self._origins, self._space)
        reconciler.for_search() if self._searching else reconciler.for_training()
        for name in self._idle() if "portfolio" in self._origins and "rows" not in self._values else ():
            self.notes.append(f"{name} is dropped: nothing that is left of the portfolio has it.")
            del self._values[key_of(name)]
        table = TableReconciler(self._values, self._origins, self._space)
        if self._searching and "rows" in self._values:
            table.rows()
        if "published" in self._values:
            table.published(self._stages[self._origins["published"][0]].get("data", Settings.data))
        self.problems += [*reconciler.problems, *table.problems]
        self.notes += [*reconciler.notes, *table.notes]
        self._warnings += reconciler.warnings

    def _refuse(self, key: str, problem: str) -> None:
        self.problems.append(f"{self._origins[key][1].where}: {key}: {problem}")


def _first_enqueued(values: _Values, origins: Mapping[str, tuple[int, Entry]], registry: Registry) -> _Values:
    """For `train`, fix what is searched as in the first enqueued configuration that idles no value given later."""
    later = {key for key in values if origins[key][0] > origins["enqueue"][0]}
    for given in values["enqueue"]:
        fixed = {key: value for key, value in keyed(given).items() if isinstance(values.get(key), Choice | Range)}
        if later.isdisjoint(map(key_of, _space_of(values | fixed, registry).idle())):
            return fixed
    return {}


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
            elif entry.key == "portfolio":
                values[entry.key] = read_configurations(
                    entry.node, {name: each.kind for name, each in registry.parameters.items()}
                )
            elif entry.key == "rows":
                values[entry.key] = read_rows(entry.node, registry)
            elif entry.key == "published":
                values[entry.key] = read_published(entry.node)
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
    if entry.key == "reuse" and isinstance(value, list):
        return [str(_anchored(replace(entry, key="storage"), str(typed), here)) for typed in value]
    if entry.key == "descriptions":
        return _absolute(str(value), entry.folder)
    if entry.key == "data" and isinstance(value, list):
        sources = [*dict.fromkeys(str(_anchored(entry, str(typed), here)) for typed in value)]
        return sources if sources[1:] else sources[0]
    if entry.key == "encoders" and isinstance(value, list):
        return [*dict.fromkeys(str(_anchored(replace(entry, key="backbone"), str(typed), here)) for typed in value)]
    if not here and _only_the_head_can_resolve(str(value).removeprefix(LOCAL)):
        return value
    if entry.key == "unlabelled" or (entry.key == "storage" and not str(value).startswith(S3)):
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
    if key in ("data", "backbone", "encoders") and isinstance(value, list):
        return " Also: ".join(filter(None, (_value_problem(key, str(each), searching) for each in value))) or None
    if key == "reuse" and isinstance(value, list) and searching:
        lacking = [path for path in map(str, value) if not Path(path).is_dir()]
        return f"there is no folder {lacking[0]}. Give a search's, or set reuse to null." if lacking else None
    if key == "unlabelled" and not Path(str(value)).is_dir():
        return f"there is no folder {value}. Give a folder of images."
    if key == "resources.gpu" and isinstance(value, float) and value and not 0.01 <= value <= 1:
        return f"got {value}, but a trial uses one GPU at most. Give a share from 0.01 to 1, or 0 for none."
    if (
        key in ("backbone", "encoders")
        and str(value).startswith(LOCAL)
        and not Path(str(value).removeprefix(LOCAL)).is_dir()
    ):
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
