"""From a valid spec to the features and the text tower that trials work on. The cheapest checks come first."""

import platform
import uuid
from dataclasses import dataclass, replace
from importlib import metadata

from pretune.backbone.compute import CPU, Compute, best_compute
from pretune.backbone.loading import Backbone, load_backbone
from pretune.backbone.text_tower import TextTower
from pretune.data.selection import Selection
from pretune.prompts.parameter import Params
from pretune.prompts.sentences import name_warnings
from pretune.search.observer import Observer
from pretune.search.records import Manifest
from pretune.search.spec import Spec
from pretune.search.survey import survey
from pretune.search.wording import check_wording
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

    def check_sentences(self, configurations: list[Params]) -> None:
        check_wording(self.spec.space, configurations, self.selection, self.backbone.text.tokenizer)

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
        """Return the text tower without its library's tokenizer. It knows the texts of `check_sentences`."""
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
        return build_task(
            self.selection,
            self.backbone,
            self.compute,
            augment=augment,
            views=views,
            resize=settings.resize,
            progress=observer.encoding,
        )


def load_inputs(spec: Spec, observer: Observer) -> Inputs:
    selection = survey(spec, observer).accepted(observer)
    observer.stage(f"Loading {spec.settings.backbone}")
    backbone = load_backbone(spec.settings.backbone)
    for warning in name_warnings(selection.classes.names, backbone.text.tokenizer):
        observer.note(warning)
    return Inputs(spec, selection, backbone)
