"""What a folder's runs are results of: the search's definition, and the data and the weights that it met."""

import hashlib
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from pretune.config.definition import Definition, Descriptions
from pretune.config.rows import RowSearch, TableRow
from pretune.config.settings import DEFAULTS, SETTINGS, USUAL_VIEWS, Settings
from pretune.config.space import Space
from pretune.data.draw import Draw
from pretune.features.needs import VARIED
from pretune.migrate import FORMAT_VERSION
from pretune.parts.core.identities import digest_of, owners
from pretune.parts.core.parameter import Params
from pretune.parts.core.plugins import Plugin
from pretune.parts.core.registry import BUILT_IN, Registry, without_idle_switches
from pretune.results import Provenance
from pretune.store.run import Run
from pretune.version import __version__

CODE = "code/"
"""How the key of a fact about a plugin or a passed class begins."""


@dataclass(frozen=True)
class SpaceVersion:
    """One version of a search's space, which lasts from one edit to the next."""

    parameters: dict[str, Any]
    """Its parameters, as a search file has them."""
    began: float
    """The Unix time at which it began, or 0 if that is not known."""


@dataclass(frozen=True)
class Implied:
    """A parameter that came after some runs, as a plugin's switch may, with the value that they had in effect."""

    name: str
    """The parameter's name."""
    value: Any
    """Its value in those runs."""
    when: dict[str, Any]
    """The values of other parameters under which it applies."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The content of `search.json`. It holds the search's definition as of the latest start."""

    search_id: str
    """The id by which the search is known in MLflow."""
    begun_by: str = __version__
    """The release of pretune that began the search."""
    name: str
    """The name of its search file."""
    settings: dict[str, Any]
    """Every setting, by key."""
    spaces: list[SpaceVersion]
    """Each version of the space."""
    plugins: list[dict[str, Any]] = field(default_factory=list)
    """A copy of each plugin, with the user's modules that it imports."""
    code: dict[str, str] = field(default_factory=dict)
    """The digests of the plugins and the passed classes, and of the user's code that they use."""
    is_code_whole: bool = True
    """If not, `code` has only the plugins and the classes themselves."""
    descriptions: dict[str, list[str]] | None = None
    """A copy of the sentences about each class."""
    descriptions_digest: str | None = None
    """A hash of those sentences."""
    baselines: list[Params] = field(default_factory=list)
    """The configurations of the baselines. Like the next two, they have what the data and the backbone filled in."""
    defaults: list[Params] = field(default_factory=list)
    """Each method's preset, under the latest version's fixed values."""
    cells: list[Params] = field(default_factory=list)
    """A grid's configurations."""
    rows: list[TableRow] = field(default_factory=list)
    """A table's rows, each with its configurations or its searches."""
    own_parameters: list[str] | None = None
    """Those of the user's parts, if they are known."""
    planned: int = 0
    """The number of trials that there will be in the end, those of earlier versions of the space included."""
    is_sampler_spent: bool = False
    """Whether the latest start found nothing left to propose short of that number."""
    leaders: list[Params] = field(default_factory=list)
    """The best configurations of the round before, which are tried first."""
    unvaried: Params = field(default_factory=dict)
    """The backbone or the augmentation of the runs from before an edit made it a choice."""
    implied: list[Implied] = field(default_factory=list)
    """The other parameters that some runs' records lack."""
    unstated_basis: dict[str, str] = field(default_factory=dict)
    """What the runs that name no basis are taken to depend on: all that the search had when it first met them."""
    unstated_code: dict[str, dict[str, str]] = field(default_factory=dict)
    """Apart from that, the code that each of them used, by `role/number`."""
    datasets: list[str]
    """The names that the data sets' results are stored under."""
    fingerprints: dict[str, dict[str, str]]
    """By data set, a hash of its images in each draw that was ever planned, by `shots/seed`."""
    traits: dict[str, dict[str, str]] = field(default_factory=dict)
    """By data set, its own `template` and `augment`, any `benchmark` that it is, and a hash of how it is `read`."""
    joint_fingerprints: dict[str, str] = field(default_factory=dict)
    """One hash over all the data sets, for each draw in which their own are not known until the search is resumed."""
    backbones: dict[str, str]
    """A hash of the weights of each backbone that the search has ever had, by name."""
    encoders: dict[str, str] = field(default_factory=dict)
    """The same of each further frozen encoder, by key."""
    versions: dict[str, str] = field(default_factory=dict)
    """The versions of the libraries, by name."""
    provenance: Provenance
    """The conditions behind the results."""
    redrawn: list[str] | None = None
    """Which of `train` and `val` have images that differ between seeds, once a start has had several seeds."""
    round: int = 1
    """The number of the round. A cross-validated search begins another whenever its data has changed."""
    format_version: int = FORMAT_VERSION
    """The version of this format."""

    @classmethod
    def of(cls, definition: Definition, fill: Callable[[Params], Params] = dict, **found: Any) -> Self:
        """Return that of a new search, with what was `found` in preparing it."""
        registry, descriptions = definition.registry, definition.descriptions
        settings, space, datasets = definition.settings, definition.space, [*definition.sources]
        has_cells = settings.sampler == "grid" or not definition.searching
        unfound: dict[str, Any] = {
            "datasets": datasets,
            "fingerprints": {},
            "backbones": {},
            "provenance": Provenance(),
        }
        return cls(
            search_id=uuid.uuid4().hex,
            name=definition.name,
            settings=definition.settings.by_key(),
            spaces=[SpaceVersion(definition.space.as_document(), time.time())],
            plugins=[plugin.as_document() for plugin in registry.plugins],
            code=registry.digests(),
            descriptions=descriptions.sentences if descriptions else None,
            descriptions_digest=descriptions.digest if descriptions else None,
            defaults=[] if settings.rows else [*map(fill, space.baselines())],
            cells=[*map(fill, space.cells())] if has_cells else [],
            rows=[row.planned(settings, datasets, registry, fill) for row in definition.rows],
            own_parameters=[name for name in registry.parameters if name not in BUILT_IN.parameters],
            **unfound | found,
        )

    def definition(self, registry: Registry = BUILT_IN) -> Definition:
        """This runs no plugin, so its space knows the parameters of none unless their registry is given."""
        descriptions = Descriptions(self.descriptions) if self.descriptions else None
        space = Space.of_document(self.parameters, registry)
        names = dict(zip(self._settings.sources, self.datasets, strict=False))
        return Definition(self.name, self._settings, space, descriptions=descriptions, stored_names=names)

    @cached_property
    def _settings(self) -> Settings:
        return Settings.of_keys(self.settings)

    @property
    def searches(self) -> list[RowSearch]:
        """Rows with equal values share one."""
        return [*{each.arm: each for row in self.rows for each in row.searches}.values()]

    @property
    def plugin_copies(self) -> list[Plugin]:
        return [*map(Plugin.of_document, self.plugins)]

    @property
    def parameters(self) -> dict[str, Any]:
        """The latest version's. A backbone or an augmentation is among them if it is a choice."""
        return self.spaces[-1].parameters

    @property
    def once_given(self) -> set[str]:
        """The parameters that any version of the space has fixed or searched."""
        return {name for version in self.spaces for name in version.parameters}

    @property
    def given(self) -> list[str]:
        """The parameters that any version of the space or any row has, apart from the method."""
        maps = [version.parameters for version in self.spaces]
        maps += [values for row in self.rows for values in (row.parameters, *row.data.values())]
        return [name for name in dict.fromkeys(name for each in maps for name in each) if name != "method"]

    @property
    def shaping_settings(self) -> dict[str, Any]:
        """Those that shape the results and are no choice, with digests in place of the user's files."""
        settings = DEFAULTS | self.settings | {"plugins": self.code or None, "descriptions": self.descriptions_digest}
        settings["views"] = settings["views"] or USUAL_VIEWS
        choices = {*VARIED} & self.parameters.keys()
        return {key: settings[key] for key, each in SETTINGS.items() if each.shapes_results and key not in choices}

    @property
    def draws(self) -> dict[str, str]:
        """The fingerprint of all the data in each draw."""
        each = [self.fingerprints.get(name, {}) for name in self.datasets]
        known = [draw for draw in each[0] if all(draw in own for own in each)]
        own = {draw: joined([self.fingerprints[name][draw] for name in self.datasets]) for draw in known}
        return own | self.joint_fingerprints

    @property
    def data_fingerprint(self) -> str:
        return next(iter(self.draws.values()))

    @property
    def backbone_fingerprint(self) -> str:
        return self.backbones[self.settings["backbone"]]

    @cached_property
    def facts(self) -> dict[str, str]:
        """All that a run may depend on besides its configuration and its seeds."""
        precisions = {"text": self.provenance.precision, "image": self.provenance.image_precision}
        return {
            **{f"data/{name}/{draw}": each for name, own in self.fingerprints.items() for draw, each in own.items()},
            **{f"backbone/{name}": each for name, each in self.backbones.items()},
            **{f"encoder/{key}": each for key, each in self.encoders.items()},
            **{f"precision/{tower}": each for tower, each in precisions.items() if each},
            **{CODE + owner: digest_of(owner, self.code) for owner in owners(self.code)},
        }

    def basis_of(self, run: Run, registry: Registry) -> dict[str, str]:
        owners = {
            owner for params in run.configurations if run.role != "ensemble" for owner in registry.owners_in(params)
        }
        keys = [
            *(f"data/{name}/{draw_key(run.drawn)}" for name in self.datasets_of(run)),
            f"backbone/{run.params.get('backbone', self.settings['backbone'])}",
            *(f"encoder/{key}" for key in self.encoders),
            "precision/text",
            "precision/image",
            *(CODE + owner for owner in sorted(owners)),
        ]
        return {key: self.facts[key] for key in keys if key in self.facts}

    def stated_basis(self, run: Run) -> dict[str, str]:
        """Return that of a run as it is stored. One that has not begun has none."""
        if run.basis or not run.started:
            return run.basis
        return self.unstated_basis | self.unstated_code.get(f"{run.role}/{run.number}", {})

    def datasets_of(self, run: Run) -> list[str]:
        """Return those that a run has had, or is to have."""
        named = dict.fromkeys(key.split("/")[1] for key in self.stated_basis(run) if key.startswith("data/"))
        return [*(run.results or named)] or ([run.only] if run.only else self.datasets)

    def changed_code(self, run: Run) -> list[str]:
        """Return the plugins and the passed classes that a run used, and that are now otherwise or gone."""
        used = {key: value for key, value in self.stated_basis(run).items() if key.startswith(CODE)}
        return [key.removeprefix(CODE) for key, value in used.items() if value not in self._code_digests]

    @cached_property
    def _code_digests(self) -> set[str]:
        """Whatever their files are called."""
        return {value for key, value in self.facts.items() if key.startswith(CODE)}

    def counts(self, run: Run) -> bool:
        """Tell whether all that a run depends on is still as it was, and whether its data is what is asked for."""
        wanted, settings = {*self.datasets} & {run.only} if run.only else {*self.datasets}, self._settings
        if {*self.datasets_of(run)} != wanted or self.changed_code(run):
            return False
        if settings.can_grow and run.role == "trial" and run.drawn not in settings.draws:
            return False
        if settings.can_grow and run.role == "probe" and all(draw.shots != run.shots for draw in settings.draws):
            return False
        return all(self.facts.get(key, value) == value for key, value in self.stated_basis(run).items())

    def completed(self, run: Run) -> Run:
        """Give a run the parameters that came after it, and its backbone the name that those weights have now."""
        if not run.is_trained:
            return run
        by_data = {name: self._completed(params) for name, params in run.by_data.items()}
        return replace(run, params=self._completed(run.params), by_data=by_data)

    def _completed(self, stored: Params) -> Params:
        """It loses the switches of parts that it did without, and that are gone."""
        params = self.unvaried | stored
        for each in self.implied:
            if all(params.get(name) == value for name, value in each.when.items()):
                params.setdefault(each.name, each.value)
        listed = self.parameters.get("backbone", [])
        if "backbone" in params and params["backbone"] not in listed:
            names = {self.backbones.get(name): name for name in listed}
            params["backbone"] = names.get(self.backbones.get(params["backbone"], ""), params["backbone"])
        if self.own_parameters is None:
            return params
        kept = {*without_idle_switches(params), *self.own_parameters}
        return {name: value for name, value in params.items() if name in kept}

    def is_superseded(self, run: Run) -> bool:
        """Tell whether this is a run of a method's defaults that an edit has since changed or removed."""
        if run.role not in ("baseline", "confirmation") or run.sources or not self.spaces[1:]:
            return False
        return run.params not in self.defaults and run.params["method"] != "zeroshot"

    def is_behind(self, other: Self) -> bool:
        """Tell whether another copy of this search has seen more edits."""
        return self.search_id == other.search_id and len(self.spaces) < len(other.spaces)

    def has_data_of(self, other: Self) -> bool:
        shares_a_draw = bool(self.draws.keys() & other.draws.keys())
        return shares_a_draw and {*self.datasets} == {*other.datasets} and not self.changed_data(other)

    def changed_data(self, other: Self) -> list[str]:
        """Return the data sets that both know, and that are not the same. Those with one hash count together."""
        for draw in self.joint_fingerprints.keys() & other.draws.keys():
            theirs = [other.fingerprints.get(name, {}).get(draw, "") for name in self.datasets]
            if self.joint_fingerprints[draw] not in (joined(theirs), other.joint_fingerprints.get(draw)):
                return self.datasets

        def differs(name: str) -> bool:
            theirs = other.fingerprints.get(name, {})
            return any(theirs.get(draw, each) != each for draw, each in self.fingerprints.get(name, {}).items())

        return [*filter(differs, other.datasets)]


def draw_key(draw: Draw) -> str:
    return f"{draw.shots}/{draw.seed}"


def joined(fingerprints: list[str]) -> str:
    """Return one fingerprint for several data sets."""
    return hashlib.sha256("".join(fingerprints).encode()).hexdigest()[:16] if fingerprints[1:] else fingerprints[0]
