"""A search's inputs for each backbone and augmentation that it varies. None is encoded until a run needs it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from pretune.backbone.loading import Backbone
from pretune.backbone.names import PUBLISHED_BACKBONES
from pretune.backbone.tokenizer import Tokenizer
from pretune.config.definition import Definition
from pretune.config.space import Choice
from pretune.data.listing import Listing
from pretune.decision.search import Search
from pretune.errors import InputError, bullets
from pretune.features.variant import Variant
from pretune.observer import Observer
from pretune.parts.core.parameter import Params
from pretune.search.preparation import VariantInputs, backbone_of
from pretune.search.selecting import select_all
from pretune.store.manifest import Manifest
from pretune.training.cost import cost_refusal, encoding_cost


@dataclass(frozen=True)
class _Known:
    """What is kept of a backbone whose weights are not needed yet."""

    fingerprint: str
    tokenizer: Tokenizer


class Inputs:
    """Every backbone is checked at the start. Only the first stays in memory, and the others are loaded on demand."""

    def __init__(self, definition: Definition, observer: Observer, listings: Sequence[Listing | None] = ()) -> None:
        """The `listings` are those of the search that goes on, if any."""
        self._observer, selections = observer, select_all(definition, observer, listings)
        self._known: dict[str, _Known] = {}
        self._earlier: Sequence[Params] = ()
        refusals: dict[str, str] = {}
        first: VariantInputs | None = None
        for name in definition.backbones:
            inputs = VariantInputs(definition, selections, backbone_of(definition, name, observer), observer)
            limit = definition.settings.max_gflops
            if limit and (refusal := cost_refusal(encoding_cost(inputs.backbone.image, inputs.compute), limit)):
                refusals[name] = f"{name} is ruled out. {refusal}"
                continue
            inputs.check(observer)
            self._known[name] = _known(inputs.backbone)
            first = first or inputs
        if first is None:
            raise InputError(f"Raise max_gflops, or give a smaller backbone:{bullets([*refusals.values()])}")
        for refusal in refusals.values():
            observer.note(refusal)
        if refusals:
            first.definition = _with_backbones(definition, self._known)
        self._first = Variant.of(first.definition.space.first_variant)
        self._inputs = {self._first: first.under(self._first, first.backbone)}

    @property
    def first(self) -> VariantInputs:
        """Those that the baselines run on."""
        return self._inputs[self._first]

    @property
    def definition(self) -> Definition:
        return self.first.definition

    def manifest(self) -> Manifest:
        """Return that of a search that would begin now."""
        definition, findings = self.definition, self.first.findings()
        space, provenance = definition.space, findings.pop("provenance")
        is_published = all(name in PUBLISHED_BACKBONES for name in self._known)
        departures = [*dict.fromkeys([*provenance.departures, *self._departures])]
        has_cells = definition.settings.sampler == "grid" or not definition.searching
        return Manifest.of(
            definition,
            baselines=[*map(self.fill, self.first.baselines)],
            defaults=[*map(self.fill, space.baselines())],
            cells=[*map(self.fill, space.cells())] if has_cells else [],
            backbones={name: each.fingerprint for name, each in self._known.items()},
            provenance=replace(provenance, published_backbone=is_published, departures=departures),
            **findings,
        )

    def serve(self, search: Search) -> None:
        """Before anything is encoded, take a search's names for the data, and allow for its earlier configurations.

        Those may have to run again, though an edit may have taken them out of the space.
        """
        self.first.rename(search.manifest.datasets)
        runs = (run for run in search.runs if run.state == "running" or (run.role, run.state) == ("trial", "complete"))
        self._earlier = [run.params for run in runs if run.space < len(search.manifest.spaces)]
        if self._earlier:
            self._prepare(self._first, self.first.backbone)

    def fill(self, params: Params) -> Params:
        name = params.get("backbone", self.definition.settings.backbone)
        if name not in self._known:  # one that the space no longer has
            self._known[name] = _known(self.of(Variant.of(params)).backbone)
        return self.first.fill(params, self._known[name].tokenizer)

    def of(self, variant: Variant) -> VariantInputs:
        if variant not in self._inputs:
            name = variant.backbone or self.definition.settings.backbone
            self._prepare(variant, backbone_of(self.definition, name, self._observer))
        return self._inputs[variant]

    @property
    def _departures(self) -> list[str]:
        choice = self.definition.space.searched.get("augment")
        augments = choice.values if isinstance(choice, Choice) and self.definition.settings.protocol else ()
        return [f"augment={each}" for each in augments if each != "reference"]

    def _prepare(self, variant: Variant, backbone: Backbone) -> None:
        its_own = [params for params in self._earlier if Variant.of(params).backbone == variant.backbone]
        self._inputs[variant] = self.first.under(variant, backbone, its_own)
        self._inputs[variant].check(Observer())  # for the texts that workers will need


def _known(backbone: Backbone) -> _Known:
    return _Known(backbone.identity.fingerprint, backbone.text.tokenizer)


def _with_backbones(definition: Definition, names: Iterable[str]) -> Definition:
    space = replace(definition.space, searched=definition.space.searched | {"backbone": Choice(tuple(names))})
    if definition.settings.sampler != "grid":
        return replace(definition, space=space)
    trials = len(definition.settings.draws) * space.count(definition.settings.trials)
    return replace(definition, space=space, settings=replace(definition.settings, trials=trials))
