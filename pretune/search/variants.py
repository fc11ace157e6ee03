"""A search's inputs for each backbone and augmentation that it varies. None is encoded until a run needs it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from pretune.backbone.loading import Backbone
from pretune.backbone.names import PUBLISHED_BACKBONES
from pretune.backbone.tokenizer import Tokenizer
from pretune.config.space import Choice
from pretune.config.spec import Spec
from pretune.errors import InputError, bullets
from pretune.features.variant import Variant
from pretune.parts.core.parameter import Params
from pretune.runs.observer import Observer
from pretune.runs.records import Listing, Manifest
from pretune.search.preparation import Inputs, backbone_of
from pretune.search.selecting import select_all
from pretune.training.cost import cost_refusal


@dataclass(frozen=True)
class _Known:
    """What is kept of a backbone whose weights are not needed yet."""

    fingerprint: str
    tokenizer: Tokenizer


class Variants:
    """Every backbone is checked at the start. Only the first stays in memory, and the others are loaded on demand."""

    def __init__(self, spec: Spec, observer: Observer, listings: Sequence[Listing | None] = ()) -> None:
        """The `listings` are those of the search that goes on, if any."""
        self._observer, selections = observer, select_all(spec, observer, listings)
        self._known: dict[str, _Known] = {}
        self._earlier: Sequence[Params] = ()
        refusals: dict[str, str] = {}
        first: Inputs | None = None
        for name in spec.backbones:
            inputs = Inputs(spec, selections, backbone_of(spec, name, observer), observer)
            limit = spec.settings.max_gflops
            if limit and (refusal := cost_refusal(inputs.frozen_cost(), limit)):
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
            first.spec = _with_backbones(spec, self._known)
        self._first = Variant.of(first.spec.space.first_variant)
        self._inputs = {self._first: first.under(self._first, first.backbone)}

    @property
    def first(self) -> Inputs:
        """Those that the baselines run on."""
        return self._inputs[self._first]

    @property
    def spec(self) -> Spec:
        return self.first.spec

    def manifest(self) -> Manifest:
        manifest = self.first.manifest()
        is_published = all(name in PUBLISHED_BACKBONES for name in self._known)
        departures = [*dict.fromkeys([*manifest.provenance.departures, *self._departures])]
        return replace(
            manifest,
            provenance=replace(manifest.provenance, published_backbone=is_published, departures=departures),
            backbones={name: each.fingerprint for name, each in self._known.items()},
            defaults=[*map(self.fill, self.spec.space.baselines())],
        )

    def admit(self, earlier: Sequence[Params]) -> None:
        """Before anything is encoded, allow for configurations that may run again though the space has left them."""
        self._earlier = earlier
        if earlier:
            self._prepare(self._first, self.first.backbone)

    def fill(self, params: Params) -> Params:
        name = params.get("backbone", self.spec.settings.backbone)
        if name not in self._known:  # one that the space no longer has
            self._known[name] = _known(self.inputs(Variant.of(params)).backbone)
        return self.first.fill(params, self._known[name].tokenizer)

    def inputs(self, variant: Variant) -> Inputs:
        if variant not in self._inputs:
            name = variant.backbone or self.spec.settings.backbone
            self._prepare(variant, backbone_of(self.spec, name, self._observer))
        return self._inputs[variant]

    @property
    def _departures(self) -> list[str]:
        choice = self.spec.space.searched.get("augment")
        augments = choice.values if isinstance(choice, Choice) and self.spec.settings.protocol else ()
        return [f"augment={each}" for each in augments if each != "reference"]

    def _prepare(self, variant: Variant, backbone: Backbone) -> None:
        its_own = [params for params in self._earlier if Variant.of(params).backbone == variant.backbone]
        self._inputs[variant] = self.first.under(variant, backbone, its_own)
        self._inputs[variant].check(Observer())  # for the texts that workers will need


def _known(backbone: Backbone) -> _Known:
    return _Known(backbone.identity.fingerprint, backbone.text.tokenizer)


def _with_backbones(spec: Spec, names: Iterable[str]) -> Spec:
    space = replace(spec.space, searched=spec.space.searched | {"backbone": Choice(tuple(names))})
    if spec.settings.sampler != "grid":
        return replace(spec, space=space)
    trials = len(spec.settings.draws) * space.count(spec.settings.trials)
    return replace(spec, space=space, settings=replace(spec.settings, trials=trials))
