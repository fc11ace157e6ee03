"""From a valid spec to the features and the text tower that trials work on. The cheapest checks come first."""

import platform
import uuid
from dataclasses import dataclass, replace
from importlib import metadata

from pretune.backbone.compute import CPU, Compute, best_compute
from pretune.backbone.features import Reader
from pretune.backbone.loading import Backbone, load_backbone
from pretune.backbone.text_tower import TextTower
from pretune.data.selection import Selection
from pretune.prompts.parameter import Params
from pretune.prompts.requirements import DECIDING
from pretune.prompts.sentences import name_warnings
from pretune.search.feasibility import check_configurations
from pretune.search.observer import Observer
from pretune.search.records import Manifest
from pretune.search.spec import Spec
from pretune.search.survey import survey
from pretune.training.task import Task, build_task, provenance

_LIBRARIES = ("pretune", "torch", "torchvision", "open_clip_torch", "transformers", "pillow", "ray", "optuna", "mlflow")


@dataclass(frozen=True)
class Inputs:
    spec: Spec
    selection: Selection
    backbone: Backbone

    @property
    def compute(self) -> Compute:
        """What this process computes on."""
        return CPU if self.spec.settings.gpu == 0 else best_compute()

    def check(self, baselines: list[Params]) -> None:
        """Refuse now whatever a trial would find that it cannot run."""
        check_configurations(self.spec.space, baselines, self.selection, self.backbone)

    def manifest(self) -> Manifest:
        installed = {name: each.version for name in _LIBRARIES for each in metadata.distributions(name=name)}
        return Manifest(
            uuid.uuid4().hex,
            self.spec.identity(),
            self.selection.fingerprint(),
            self.backbone.identity.fingerprint,
            {"python": platform.python_version(), **installed},
            provenance(self.selection, self.backbone.identity),
        )

    def text_tower(self) -> TextTower:
        """Return the text tower without its library's tokenizer. It knows the texts of `check`."""
        return replace(self.backbone.text, tokenizer=self.backbone.text.tokenizer.portable())

    def task(self, baselines: list[Params], observer: Observer) -> Task:
        settings = self.spec.settings
        augment = settings.augment or self.selection.dataset.augment
        epochs = max(params.get("epochs", 0) for params in (*baselines, *self.spec.space.corners(["epochs"])))
        views = min(1 if augment == "none" else settings.views, epochs)
        if augment == "reference" and views < epochs:
            observer.note(
                f"Up to {epochs} epochs cycle through {views} views of each shot. "
                f"The published protocol has a fresh view every epoch: --set views={epochs}."
            )
        reader = Reader(self.backbone, self.compute, settings.resize, settings.frames, self.selection.dataset.benchmark)
        configurations = [*baselines, *self.spec.space.corners(DECIDING)]
        return build_task(
            self.selection, reader, configurations, augment=augment, views=views, progress=observer.images
        )


def load_inputs(spec: Spec, observer: Observer) -> Inputs:
    selection = survey(spec, observer).accepted(observer)
    observer.stage(f"Loading {spec.settings.backbone}")
    backbone = load_backbone(spec.settings.backbone)
    for warning in name_warnings(selection.classes.names, backbone.text.tokenizer):
        observer.note(warning)
    return Inputs(spec, selection, backbone)
