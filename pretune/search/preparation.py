"""From a valid spec to the features and the text tower that trials work on. The cheapest checks come first."""

import gc
import hashlib
import platform
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from importlib import metadata
from itertools import chain
from typing import Self

import numpy as np
import torch

from pretune.allocator import release_freed_memory
from pretune.backbone.compute import Compute, best_compute, compute_on
from pretune.backbone.image_tower import ImageTower
from pretune.backbone.loading import Backbone, load_backbone
from pretune.backbone.tokenizer import Tokenizer
from pretune.config.settings import SETTINGS, Settings
from pretune.config.spec import Spec
from pretune.data.dataset import PLAIN_TEMPLATE
from pretune.data.draw import Draw
from pretune.data.provenance import Provenance
from pretune.data.selection import Selection, differing_splits
from pretune.features.needs import Needs
from pretune.features.reader import Extractors, Reader
from pretune.features.sentences import description_sentences, name_warnings
from pretune.features.stored_arrays import check_room
from pretune.features.texts import Described, description_features
from pretune.features.variant import Variant
from pretune.model.feasibility import check_configurations, check_shots
from pretune.parts.core.parameter import Params
from pretune.runs.observer import Observer
from pretune.runs.records import Listing, Manifest, SpaceVersion
from pretune.search.selecting import select_all
from pretune.training.cost import measure
from pretune.training.execution import Workload
from pretune.training.history import Cost
from pretune.training.task import Task, Tasks, build_task, provenance, view_groups
from pretune.version import __version__

_LIBRARIES = ("torch", "torchvision", "open_clip_torch", "transformers", "pillow", "ray", "optuna", "mlflow")


class Inputs:
    """A search's selected images and its backbone, from which it makes the tasks."""

    def __init__(
        self,
        spec: Spec,
        selections: dict[str, dict[Draw, Selection]],
        backbone: Backbone,
        observer: Observer,
        earlier: Sequence[Params] = (),
    ) -> None:
        """The `earlier` configurations may run too, though they lie outside the space."""
        self.spec, self.backbone, self._selections, self._observer = spec, backbone, selections, observer
        self._earlier = earlier
        self._tasks: Tasks = {}

    def under(self, variant: Variant, backbone: Backbone, earlier: Sequence[Params] = ()) -> Self:
        """Return the same images, to be encoded in another way."""
        spec = replace(self.spec, settings=replace(self.spec.settings, **variant.as_params()))
        return type(self)(spec, self._selections, backbone, self._observer, earlier)

    @property
    def compute(self) -> Compute:
        """What this process computes on."""
        settings = self.spec.settings
        return best_compute(settings.precision, settings.cuda_graphs, settings.may_use_gpu)

    @property
    def on_all_classes(self) -> bool:
        return not any(selection.classes.new for selection in self._first.values())

    @cached_property
    def baselines(self) -> list[Params]:
        """Zero-shot with the data's template and with the plain one, then each method's preset if that is a rival."""
        spec = self.spec
        if not spec.searching:
            return []
        templates = dict.fromkeys([spec.space.fixed.get("template", self._template), PLAIN_TEMPLATE])
        untemplated = spec.registry.configure({"method": "zeroshot", **spec.space.first_variant})
        zero_shot = [untemplated | {"template": template} for template in templates]
        has_presets = spec.settings.sampler != "grid" and not spec.settings.cross_validates
        return [*zero_shot, *spec.space.baselines()] if has_presets else zero_shot

    def fill(self, params: Params, tokenizer: Tokenizer | None = None) -> Params:
        """Fill in the defaults that come from the backbone and the data. Templates that differ stay unset."""
        return self.spec.registry.fill(params, tokenizer or self.backbone.text.tokenizer, self._template)

    def frozen_cost(self) -> Cost:
        """Return that of one image's pass through the unprompted tower."""
        width, height = self.backbone.image.preprocess.size
        blank = np.zeros((1, 3, height, width), np.uint8)
        return measure(lambda: self.backbone.image.encode([blank], self.compute))

    def check(self, observer: Observer) -> None:
        """Refuse now whatever a trial would find that it cannot run."""
        for selection in self._first.values():
            for warning in name_warnings(selection.classes.names, self.backbone.text.tokenizer):
                observer.note(warning)
            check_configurations(self._representatives, self.spec.registry, self.backbone, selection)
            if not self.spec.settings.cross_validates:  # where a head that needs more shots only loses its trial
                check_shots(self._representatives, self.spec.registry, selection, self._views_of(selection))
            if descriptions := self.spec.descriptions:
                description_sentences(descriptions.of(selection.classes), self.backbone.text.tokenizer)

    def fix_precision(self, precision: str) -> None:
        """Make every machine compute in this one, whatever it would choose."""
        self.spec = replace(self.spec, settings=replace(self.spec.settings, precision=precision))

    def rename(self, names: list[str]) -> None:
        """Data that has moved keeps the names that its results were stored under."""
        self._selections = dict(zip(names, self._selections.values(), strict=True))

    def manifest(self) -> Manifest:
        installed = {name: each.version for name in _LIBRARIES for each in metadata.distributions(name=name)}
        settings = self.spec.settings
        fingerprints = {
            f"{draw.shots}/{draw.seed}": _joined([drawn[draw].fingerprint() for drawn in self._selections.values()])
            for draw in (*settings.draws, *settings.fresh_draws)
        }
        return Manifest(
            uuid.uuid4().hex,
            self.spec.identity(),
            next(iter(fingerprints.values())),
            self.backbone.identity.fingerprint,
            {"python": platform.python_version(), "pretune": __version__, **installed},
            Provenance.of_all([*map(self._provenance, self._first.values())]),
            datasets=[*self._selections],
            draws=fingerprints,
            latest={key: getattr(settings, each.attribute) for key, each in SETTINGS.items()},
            planned=settings.trials if settings.sampler == "grid" else self.spec.space.count(settings.trials),
            edition=self.spec.edition,
            redrawn=self._redrawn,
            spaces=[SpaceVersion(self.spec.space.as_document(), time.time())],
            module_folders=self.spec.registry.module_folders,
        )

    def listings(self) -> dict[str, Listing]:
        return {name: Listing.of(*drawn.values()) for name, drawn in self._selections.items()}

    def workload(self, tasks: Tasks) -> Workload:
        """Its text tower goes without its library's tokenizer, and knows the texts of `check`."""
        text, settings = self.backbone.text, self.spec.settings
        tower = replace(text, tokenizer=text.tokenizer.portable())
        return Workload(tasks, tower, self.spec.registry, settings.precision, settings.cuda_graphs)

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
        image, settings = self.backbone.image, self.spec.settings
        image.release()
        if self._tasks.keys() >= {*settings.draws, *settings.fresh_draws}:
            image = ImageTower(torch.nn.Identity(), image.preprocess, None)
        self.backbone = Backbone(self.backbone.identity, replace(self.backbone.text), image)
        gc.collect()
        release_freed_memory()
        torch.cuda.empty_cache()

    def _check_room(self, extractors: Extractors | None) -> None:
        """For every draw at once, so that a search cannot run out of disk when it comes to its confirmation."""
        arrays, folds = [], self.spec.settings.select_on == "base_folds"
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
            self._reader(selection, extractors),
            self._needs(selection),
            augment=augment,
            views=views,
            progress=partial(self._observer.images, f"Encoding images{which}"),
            folds=self.spec.settings.select_on == "base_folds",
            like=like,
        )
        described = like.described if like else self._described(selection)
        objective = self.spec.settings.objective
        return replace(task, provenance=self._provenance(selection), described=described, objective=objective)

    def _seen(self, selection: Selection) -> Selection:
        return selection.without_new_val() if self.spec.settings.select_on == "base" else selection

    def _reader(self, selection: Selection, extractors: Extractors | None) -> Reader:
        resize, frames, as_published = self.spec.settings.resize, self.spec.settings.frames, selection.dataset.benchmark
        return Reader(self.backbone, self.compute, resize, frames, as_published, selection.pixels, extractors)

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
        if not self.spec.descriptions:
            return {}
        self._observer.stage("Encoding the descriptions")
        return description_features(self.spec.descriptions.of(selection.classes), self.backbone.text.to(self.compute))

    def _augment_of(self, selection: Selection) -> str:
        return self.spec.settings.augment or selection.dataset.augment

    def _views_of(self, selection: Selection) -> int:
        views = min(1 if self._augment_of(selection) == "none" else self._views, self._wanted_views)
        # The linear probe trains even if no prompt does.
        return max(1, views) if self.spec.searching and self.on_all_classes else views

    def _needs(self, selection: Selection) -> set[Needs]:
        registry, tokenizer = self.spec.registry, self.backbone.text.tokenizer
        filled = (registry.fill(params, tokenizer, selection.dataset.template) for params in self._representatives)
        return {needs for params in filled for needs in registry.parts_of(params).needs()}

    def _provenance(self, selection: Selection) -> Provenance:
        settings = self.spec.settings
        departs = {
            "views": self._views < self._wanted_views,
            "augment": settings.augment not in (None, "reference"),
            "resize": settings.resize != "backbone",
        }
        return replace(
            provenance(selection, self.backbone.identity),
            select_on=settings.select_on,
            protocol=settings.protocol,
            departures=[f"{key}={getattr(settings, key)}" for key in departs if settings.protocol and departs[key]],
        )

    @property
    def _first(self) -> dict[str, Selection]:
        return {name: drawn[self.spec.settings.draws[0]] for name, drawn in self._selections.items()}

    @property
    def _redrawn(self) -> list[str] | None:
        settings = self.spec.settings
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
    def _representatives(self) -> list[Params]:
        """Configurations that stand for all that may run."""
        space = self.spec.space
        confirmed = space.baselines() if self.spec.settings.confirm else []
        return [*self.baselines, *confirmed, *space.part_by_part(), *self._earlier]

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
        return self._wanted_views if self.spec.settings.views == "all" else self.spec.settings.views


def announce_device(settings: Settings, observer: Observer) -> None:
    """Refuse a GPU that was asked for and cannot be used, and say why one that is there goes unused."""
    compute = compute_on(settings.device if settings.may_use_gpu else "cpu", observer.note)
    if compute.device != "cpu":
        observer.stage(f"Computing on {compute.name}")


def load_inputs(spec: Spec, observer: Observer) -> Inputs:
    selections = select_all(spec, observer)
    inputs = Inputs(spec, selections, backbone_of(spec, spec.settings.backbone, observer), observer)
    inputs.check(observer)
    return inputs


def backbone_of(spec: Spec, name: str, observer: Observer) -> Backbone:
    observer.stage(f"Loading {name}")
    backbone = load_backbone(name)
    return backbone.with_text_as_typed() if spec.edition == 1 else backbone


def _joined(fingerprints: list[str]) -> str:
    return (
        fingerprints[0] if len(fingerprints) == 1 else hashlib.sha256("".join(fingerprints).encode()).hexdigest()[:16]
    )
