"""From a definition to the tasks that runs work on. The cheapest checks come first, and nothing is encoded early."""

import gc
import platform
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib import metadata
from itertools import chain
from typing import Any, Self

import torch

from pretune.backbone.compute import Compute, best_compute, compute_on
from pretune.backbone.encoders import load_encoder
from pretune.backbone.image_tower import ImageTower
from pretune.backbone.loading import Backbone, ImageEncoder, load_backbone
from pretune.backbone.names import INT8, PUBLISHED_BACKBONES, Precisions
from pretune.backbone.tokenizer import Tokenizer
from pretune.config.definition import Definition
from pretune.config.settings import USUAL_VIEWS, Settings
from pretune.config.space import Choice
from pretune.data.dataset import PLAIN_TEMPLATE
from pretune.data.draw import Draw
from pretune.data.listing import Listing
from pretune.data.selection import Selection, differing_splits
from pretune.decision.search import Search
from pretune.errors import InputError, bullets
from pretune.features.images import ImageTowers, check_room
from pretune.features.needs import UNVARIED, VARIED, Needs, Variant
from pretune.features.reader import Extractors, Reader
from pretune.features.sentences import description_sentences, name_warnings
from pretune.features.texts import Described, description_features
from pretune.kinds import spell
from pretune.model.feasibility import check_configurations, check_shots
from pretune.observer import Observer
from pretune.parts.core.bytecode import digest
from pretune.parts.core.parameter import Params
from pretune.process import release_freed_memory
from pretune.results import Provenance
from pretune.search.selecting import select_all
from pretune.store.manifest import Manifest, draw_key
from pretune.store.run import Run
from pretune.training.execution import Workload
from pretune.training.task import Task, Tasks, build_task, cost_refusal, encoding_cost, provenance, view_groups
from pretune.version import __version__

_LIBRARIES = ("torch", "torchvision", "open_clip_torch", "transformers", "pillow", "ray", "optuna", "mlflow")


class VariantInputs:
    """A search's selected images under one backbone and augmentation, from which it makes the tasks."""

    def __init__(
        self,
        definition: Definition,
        selections: dict[str, dict[Draw, Selection]],
        backbone: Backbone,
        observer: Observer,
        further: Mapping[str, ImageEncoder],
        earlier: Sequence[Params] = (),
        variant: Variant = UNVARIED,
    ) -> None:
        """The `earlier` configurations may run too, though they lie outside the space."""
        self.variant = variant
        self.definition, self.backbone, self._selections, self._observer = definition, backbone, selections, observer
        self.further, self._earlier = further, earlier
        self._image_layers = len(backbone.image.blocks.layers) if backbone.image.blocks else 1
        self._tasks: Tasks = {}

    def under(self, variant: Variant, backbone: Backbone, earlier: Sequence[Params] = ()) -> Self:
        """Return the same images, to be encoded in another way."""
        return type(self)(self.definition, self._selections, backbone, self._observer, self.further, earlier, variant)

    @property
    def first_variant(self) -> Variant:
        """That of the first run."""
        return self.definition.variant_of(self._all_representatives[0] | self.definition.space.first_variant)

    @property
    def compute(self) -> Compute:
        """What this process computes on."""
        settings = self.definition.settings
        return best_compute(settings.precisions, settings.may_use_gpu)

    @property
    def on_all_classes(self) -> bool:
        return not any(selection.classes.new for selection in self._first.values())

    @cached_property
    def baselines(self) -> list[Params]:
        """Zero-shot with the data's template and with the plain one, then each method's preset if that is a rival."""
        definition = self.definition
        if definition.settings.rows or not definition.searching:
            return []
        templates = dict.fromkeys([definition.space.fixed.get("template", self._template), PLAIN_TEMPLATE])
        untemplated = definition.registry.configure({"method": "zeroshot", **definition.space.first_variant})
        zero_shot = [untemplated | {"template": template} for template in templates]
        return [*zero_shot, *definition.space.baselines()] if definition.settings.runs_presets else zero_shot

    def fill(self, params: Params, tokenizer: Tokenizer | None = None) -> Params:
        """Fill in the defaults that come from the backbone and the data. Those in which data sets differ stay unset."""
        first, *others = (self._filled(params, each, tokenizer) for each in self._first.values())
        agreed = {name: value if all(each[name] == value for each in others) else None for name, value in first.items()}
        return self._with_crops(agreed)

    def _filled(self, params: Params, selection: Selection, tokenizer: Tokenizer | None = None) -> Params:
        dataset, tokenizer = selection.dataset, tokenizer or self.backbone.text.tokenizer
        return self.definition.registry.fill(params, tokenizer, dataset.template, dataset.benchmark)

    def _with_crops(self, params: Params) -> Params:
        """A preset's crops and views give way to the user's, and to data that must not be cropped."""
        if any(selection.dataset.augment != "reference" for selection in self._first.values()):
            return params
        crops, settings = self.definition.registry.crops_of(params), self.definition.settings
        return {name: value for name, value in crops.items() if getattr(settings, name) is None} | params

    @property
    def towers(self) -> ImageTowers:
        return ImageTowers.of(self.backbone.encoder, self.further)

    def runnable(self, portfolio: list[Params], observer: Observer) -> list[Params]:
        """A portfolio serves any backbone and any data, and so loses what these cannot run."""
        registry, kept = self.definition.registry, []
        for given in portfolio:
            params = [self._with_crops(self.definition.space.around(given))]
            try:
                for selection in self._first.values():
                    check_configurations(params, registry, self.backbone, selection, self._further_widths)
                    self._check_shots(params, selection)
                kept.append(given)
            except InputError as error:
                observer.note(f"The portfolio goes without {spell([given])[1:-1]}. {error}")
        return kept

    @property
    def _further_widths(self) -> dict[str, int]:
        return {key: each.width for key, each in self.further.items()}

    def _check_shots(self, configurations: Sequence[Params], selection: Selection) -> None:
        settings = self.definition.settings
        for params in configurations:
            augment = params.get("augment") or settings.augment or selection.dataset.augment
            views = params.get("views") or (settings.views if isinstance(settings.views, int) else USUAL_VIEWS)
            check_shots([params], self.definition.registry, selection, 1 if augment == "none" else views)

    def check(self, observer: Observer) -> None:
        """Refuse now whatever a trial would find that it cannot run."""
        registry, every, widths = self.definition.registry, self._all_representatives, self._further_widths
        if widths and not Needs.of_all(self._needs(next(iter(self._first.values())), every)).further:
            observer.note("Nothing here reads the further encoders. They serve a head, such as head: kernel.")
        if self.definition.settings.image_precision == INT8 and not self.backbone.image.takes_int8:
            raise InputError(
                f"image_precision: int8 needs a plain Vision Transformer that it leaves accurate, and "
                f"{self.backbone.identity.name} has none. Remove that setting."
            )
        for selection in self._first.values():
            for warning in name_warnings(selection.classes.names, self.backbone.text.tokenizer):
                observer.note(warning)
            check_configurations(every, registry, self.backbone, selection, widths)
            if not self.definition.settings.validation.makes_classifier:  # where such a head only loses its trial
                self._check_shots(every, selection)
            if descriptions := self.definition.descriptions:
                description_sentences(descriptions.of(selection.classes), self.backbone.text.tokenizer)

    def fix_precisions(self, precisions: Precisions) -> None:
        """Make every machine compute in these, whatever it would choose."""
        settings = replace(self.definition.settings, precision=precisions.text, image_precision=precisions.image)
        self.definition = replace(self.definition, settings=settings)

    def findings(self) -> dict[str, Any]:
        """Return what a manifest says of the data and of this machine's libraries."""
        installed = {name: each.version for name in _LIBRARIES for each in metadata.distributions(name=name)}
        fingerprints = {
            name: {draw_key(draw): selection.fingerprint() for draw, selection in drawn.items()}
            for name, drawn in self._selections.items()
        }
        return {
            "fingerprints": fingerprints,
            "traits": {name: _traits(selection) for name, selection in self._first.items()},
            "encoders": {key: encoder.identity.fingerprint for key, encoder in self.further.items()},
            "versions": {"python": platform.python_version(), "pretune": __version__, **installed},
            "provenance": Provenance.of_all([*map(self._provenance, self._first.values())]),
            "redrawn": self._redrawn,
        }

    @cached_property
    def listings(self) -> dict[str, Listing]:
        return {name: Listing.of(*drawn.values()) for name, drawn in self._selections.items()}

    def seconds_in_tower(self, params: Params, *, is_encoded: bool) -> float:
        """Guess how long a run that tunes the image tower would spend there, its part in an ensemble included."""
        draw, seconds = self.definition.settings.draws[0], 0.0
        tuned = 1 - (params["tuning_from"] - 1) / self._image_layers
        for task in self._tasks[draw].values():
            shots, scored = len(task.train.labels), len(task.val.labels) + len(task.test.labels)
            views = len(task.train.views) * shots
            steps = params.get("total_steps") or params.get("steps_per_shot", 0) * shots / task.classes.base_count
            trained = steps * min(params["batch_size"], shots) or params["epochs"] * shots
            passes = tuned * 2 * (trained + views + scored) + (0 if is_encoded else (1 - tuned) * (views + scored))
            seconds += passes * task.frozen_cost.milliseconds / 1000
        return seconds

    def workload(self, tasks: Tasks) -> Workload:
        """Its text tower goes without its library's tokenizer, and knows the texts of `check`."""
        text, settings = self.backbone.text, self.definition.settings
        tower = replace(text, tokenizer=text.tokenizer.portable())
        return Workload(tasks, tower, self.definition.registry, settings.precisions)

    def tasks(self, draws: list[Draw], extractors: Extractors | None = None) -> Tasks:
        if not self._tasks:
            self._check_room(extractors)
        if lacking := [draw for draw in draws if draw not in self._tasks]:
            for draw in lacking:
                self._tasks[draw] = {name: self._task(name, draw, extractors) for name in self._selections}
            self._make_room_for_trials()
        return {draw: self._tasks[draw] for draw in draws}

    def _make_room_for_trials(self) -> None:
        """Let go of the towers' packed weights, and of the image tower once every draw is encoded."""
        image = self.backbone.image
        self.towers.release()
        if self._tasks.keys() >= {*self.definition.all_draws}:
            image = ImageTower(torch.nn.Identity(), image.preprocess, None)
        self.backbone = Backbone(self.backbone.identity, replace(self.backbone.text), image)
        gc.collect()
        release_freed_memory()
        torch.cuda.empty_cache()

    def _check_room(self, extractors: Extractors | None) -> None:
        """For every draw at once, so that a search cannot run out of disk when it comes to its confirmation."""
        arrays, folds = [], self.definition.settings.validation.needs_refit
        for drawn in self._selections.values():
            needs = Needs.of_all(self._needs(next(iter(drawn.values()))))
            for selection in map(self._seen, drawn.values()) if needs.has_large_forms else ():
                groups = view_groups(selection, self._augment_of(selection), self._views_of(selection), folds=folds)
                arrays += self._reader(selection, extractors).stored_arrays([*chain(*groups)], needs)
        if statement := check_room(arrays):
            self._observer.note(statement)

    def _task(self, name: str, draw: Draw, extractors: Extractors | None) -> Task:
        selection = self._selections[name][draw]
        augment, views = self._augment_of(selection), self._views_of(selection)
        if augment in ("reference", "mild") and not self._tasks and name == next(iter(self._selections)):
            self._note_few_views(views)
        has_several = len(self._selections) * len(self._selections[name]) > 1
        which = f" ({name}, {draw.shots} shots, seed {draw.seed})" if has_several else ""
        like = next((earlier[name] for earlier in self._tasks.values()), None)
        task = build_task(
            self._seen(selection),
            self.backbone,
            self._reader(selection, extractors),
            self._needs(selection),
            augment=augment,
            views=views,
            progress=partial(self._observer.images, f"Encoding images{which}"),
            folds=self.definition.settings.validation.needs_refit,
            like=like,
        )
        described = like.described if like else self._described(selection)
        objective = self.definition.settings.objective
        return replace(task, provenance=self._provenance(selection), described=described, objective=objective)

    def _seen(self, selection: Selection) -> Selection:
        return self.definition.settings.validation.seen(selection)

    def _reader(self, selection: Selection, extractors: Extractors | None) -> Reader:
        settings = self.definition.settings
        return Reader(
            self.backbone.encoder,
            self.compute,
            settings.resize,
            settings.frames,
            bool(selection.dataset.benchmark),
            selection.pixels,
            extractors,
            further=self.further if Needs.of_all(self._needs(selection)).further else {},
        )

    def _note_few_views(self, views: int) -> None:
        if views < self._epochs:
            self._observer.note(
                f"Up to {self._epochs} epochs cycle through {views} views of each shot. "
                "The published protocol has a fresh view every epoch: --set views=all."
            )
        elif views < self._wanted_views:
            self._observer.note(
                f"Heads are fitted to {views} views of each shot. As published, they have up to "
                f"{self._wanted_views}: --set views=all."
            )

    def _described(self, selection: Selection) -> Described:
        if not self.definition.descriptions:
            return {}
        self._observer.stage("Encoding the descriptions")
        return description_features(
            self.definition.descriptions.of(selection.classes), self.backbone.text.to(self.compute)
        )

    def _augment_of(self, selection: Selection) -> str:
        return self.variant.augment or self.definition.settings.augment or selection.dataset.augment

    def _views_of(self, selection: Selection) -> int:
        views = min(1 if self._augment_of(selection) == "none" else self._views, self._wanted_views)
        # The linear probe trains even if no prompt does.
        return max(1, views) if self.definition.searching and self.on_all_classes else views

    def _needs(self, selection: Selection, configurations: Sequence[Params] | None = None) -> set[Needs]:
        """By default, those of all that may run under its variant."""
        filled = (self._filled(params, selection) for params in configurations or self._representatives)
        needs = {needs for params in filled for needs in self.definition.registry.parts_of(params).needs()}
        if self.definition.settings.validation.drift_penalty:
            needs.add(Needs(features=True, templates=(selection.dataset.template,)))
        return needs

    def _provenance(self, selection: Selection) -> Provenance:
        settings = self.definition.settings
        if "augment" in self.definition.space.searched:  # and so is no preset's
            settings = replace(settings, augment=self.variant.augment or settings.augment)
        departs = {
            "views": self._views < self._wanted_views,
            "augment": settings.augment not in (None, "reference"),
            "resize": settings.resize != "backbone",
            "encoders": bool(settings.encoders),
            "image_precision": settings.image_precision == INT8,
        }
        departures = [f"{key}={getattr(settings, key)}" for key in departs if departs[key]]
        departures += ["unlabelled images"] if settings.unlabelled else []
        return replace(
            provenance(selection, self.backbone.identity, (each.identity for each in self.further.values())),
            select_on=settings.select_on,
            protocol=settings.protocol,
            departures=departures if settings.protocol else [],
        )

    @property
    def _first(self) -> dict[str, Selection]:
        return {name: drawn[self.definition.settings.draws[0]] for name, drawn in self._selections.items()}

    @property
    def _redrawn(self) -> list[str] | None:
        settings = self.definition.settings
        draws = [draw for draw in (*settings.draws, *settings.fresh_draws) if draw.shots == settings.draws[0].shots]
        if len(draws) < 2:
            return None
        by_data = ([drawn[draw] for draw in draws] for drawn in self._selections.values())
        return sorted({split for selections in by_data for split in differing_splits(selections)})

    @property
    def _template(self) -> str | None:
        templates = {selection.dataset.template for selection in self._first.values()}
        return templates.pop() if len(templates) == 1 else None

    @cached_property
    def _all_representatives(self) -> list[Params]:
        """Configurations that stand for all that may run."""
        space = self.definition.space
        confirmed = space.baselines() if self.definition.settings.confirm else []
        searched = (params for each in self.definition.spaces for params in each.part_by_part())
        return [
            *map(self._with_crops, (*self.baselines, *confirmed, *searched, *self.definition.portfolio)),
            *self._earlier,
        ]

    @cached_property
    def _representatives(self) -> list[Params]:
        """Those of them that have its variant, whichever of any listed backbones and augmentations that has."""
        listed = {name: getattr(self.variant, name) for name in VARIED if name in self.definition.space.searched}
        found = [
            each for each in self._all_representatives if self.definition.variant_of(each | listed) == self.variant
        ]
        return found or self._all_representatives

    @cached_property
    def _epochs(self) -> int:
        return max(int(params.get("epochs", 0)) for params in self._representatives)

    @cached_property
    def _wanted_views(self) -> int:
        """A fresh one for each epoch, and those that any part is fitted to."""
        selection = next(iter(self._first.values()))
        return max(self._epochs, Needs.of_all(self._needs(selection)).views)

    @property
    def _views(self) -> int:
        views = self.variant.views or self.definition.settings.views or USUAL_VIEWS
        return self._wanted_views if views == "all" else views


def _traits(selection: Selection) -> dict[str, str]:
    """Return all that results depend on in some data, besides what its fingerprint covers."""
    dataset, classes = selection.dataset, selection.classes
    read = repr((bool(dataset.benchmark), selection.published, selection.pixels, classes.own, classes.base_count))
    own = {"template": dataset.template, "augment": dataset.augment, "benchmark": dataset.benchmark or ""}
    return own | {"read": digest(ascii(read).encode())}


def announce_device(settings: Settings, observer: Observer) -> None:
    """Refuse a GPU that was asked for and cannot be used, and say why one that is there goes unused."""
    compute = compute_on(settings.device if settings.may_use_gpu else "cpu", observer.note)
    if compute.device != "cpu" or compute.has_mac_gpu:
        observer.stage(f"Computing on {compute.name}")


def backbone_of(definition: Definition, name: str, observer: Observer) -> Backbone:
    observer.stage(f"Loading {name}")
    backbone = load_backbone(name)
    return backbone if definition.settings.clean_text else backbone.with_text_as_typed()


def _encoder(name: str, observer: Observer) -> ImageEncoder:
    observer.stage(f"Loading {name}")
    return load_encoder(name)


@dataclass(frozen=True)
class _Known:
    """What is kept of a backbone whose weights are not needed yet."""

    fingerprint: str
    tokenizer: Tokenizer


class Inputs:
    """Every backbone is checked at the start. Only the first stays in memory, and the others are loaded on demand."""

    def __init__(self, definition: Definition, observer: Observer, listings: Mapping[str, Listing] = {}) -> None:
        """The `listings` are those of the search that goes on, if any."""
        self._observer, selections = observer, select_all(definition, observer, listings)
        self._known: dict[str, _Known] = {}
        self._earlier: Sequence[Params] = ()
        refusals: dict[str, str] = {}
        first: VariantInputs | None = None
        further = {name: _encoder(name, observer) for name in definition.settings.encoders or []}
        self.is_faster_in_int8 = definition.settings.leaves_precision_open
        """Whether that holds for every backbone on this machine's processor."""
        for name in definition.backbones:
            inputs = VariantInputs(definition, selections, backbone_of(definition, name, observer), observer, further)
            limit = definition.settings.max_gflops
            if limit and (refusal := cost_refusal(encoding_cost(inputs.backbone.image, inputs.compute), limit)):
                refusals[name] = f"{name} is ruled out. {refusal}"
                continue
            if definition.settings.portfolio:
                settings = replace(
                    definition.settings, portfolio=inputs.runnable(definition.settings.portfolio, observer) or None
                )
                definition = inputs.definition = replace(definition, settings=settings)
            inputs.check(observer)
            self._known[name] = _known(inputs.backbone)
            self.is_faster_in_int8 = self.is_faster_in_int8 and inputs.backbone.image.is_faster_in_int8
            first = first or inputs
        if first is None:
            raise InputError(f"Raise max_gflops, or give a smaller backbone:{bullets([*refusals.values()])}")
        for refusal in refusals.values():
            observer.note(refusal)
        first.definition = _with_backbones(definition, self._known) if refusals else definition
        self._first = first.first_variant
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
        provenance = findings.pop("provenance")
        is_published = all(name in PUBLISHED_BACKBONES for name in self._known)
        departures = [*dict.fromkeys([*provenance.departures, *self._departures])]
        return Manifest.of(
            definition,
            self.fill,
            baselines=[*map(self.fill, self.first.baselines)],
            backbones={name: each.fingerprint for name, each in self._known.items()},
            provenance=replace(provenance, published_backbone=is_published, departures=departures),
            **findings,
        )

    def serve(self, search: Search) -> None:
        """Before anything is encoded, allow for a search's earlier configurations.

        Those may have to run again, though an edit may have taken them out of the space.
        """
        runs = (run for run in search.runs if run.state == "running" or (run.role, run.state) == ("trial", "complete"))
        versions, settings = len(search.manifest.spaces), search.settings

        def has_left_portfolio(run: Run) -> bool:
            return (
                run.role == "trial"
                and run.proposer == "enqueue"
                and not (settings.is_of_portfolio(run.params) or search.space.contains(run.params))
            )

        self._earlier = [run.params for run in runs if run.space < versions or has_left_portfolio(run)]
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
    definition = replace(definition, settings=replace(definition.settings, **space.first_variant))
    if definition.settings.sampler != "grid":
        given = definition.settings.enqueue or []
        enqueue = [each for each in given if "backbone" not in each or space.holds("backbone", each["backbone"])]
        return replace(definition, space=space, settings=replace(definition.settings, enqueue=enqueue or None))
    trials = len(definition.settings.draws) * space.count(definition.settings.trials)
    return replace(definition, space=space, settings=replace(definition.settings, trials=trials))
