"""From a valid spec to the features and the text tower that trials work on. The cheapest checks come first."""

import platform
import uuid
from dataclasses import dataclass, replace
from importlib import metadata

from pretune.backbone.compute import CPU, Compute, best_compute
from pretune.backbone.loading import Backbone, load_backbone
from pretune.backbone.text_tower import TextTower
from pretune.data.draw import draw_shots
from pretune.data.sources import load_dataset
from pretune.prompts.parameter import Params
from pretune.prompts.sentences import fill_defaults, prompt_sentences, starting_tokens, template_sentences
from pretune.search.observer import Observer
from pretune.search.records import Manifest
from pretune.search.spec import Spec
from pretune.training.task import Selection, Task, build_task, select_images

_LIBRARIES = ("pretune", "torch", "torchvision", "open_clip_torch", "transformers", "pillow", "ray", "optuna", "mlflow")
_WORDING = ("context_length", "init", "class_position", "template")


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
        """Tokenise all that these configurations and the space can ask for, so that no trial finds it too long."""
        classes, tokenizer = self.selection.dataset.classes, self.backbone.text.tokenizer
        wordings = {
            tuple(params.get(name) for name in _WORDING): params
            for unfilled in (*configurations, *self.spec.space.corners(_WORDING))
            for params in [fill_defaults(unfilled, tokenizer, self.selection.dataset.template)]
        }
        for params in wordings.values():
            prompt_sentences(params, classes, tokenizer)
            if "init" in params:
                starting_tokens(params, tokenizer)
            if "template" in params:
                template_sentences(params["template"], classes, tokenizer)

    def manifest(self) -> Manifest:
        installed = {name: each.version for name in _LIBRARIES for each in metadata.distributions(name=name)}
        return Manifest(
            uuid.uuid4().hex,
            self.spec.identity(),
            self.selection.fingerprint(),
            self.backbone.identity.fingerprint,
            {"python": platform.python_version(), **installed},
        )

    def text_tower(self) -> TextTower:
        """Return the text tower without its library's tokenizer. It knows the texts of `check_sentences`."""
        return replace(self.backbone.text, tokenizer=self.backbone.text.tokenizer.portable())

    def task(self, baselines: list[Params], observer: Observer) -> Task:
        settings = self.spec.settings
        augment = settings.augment or self.selection.dataset.augment
        epochs = max(params.get("epochs", 0) for params in (*baselines, *self.spec.space.corners(["epochs"])))
        views = min(1 if augment == "none" else settings.views, epochs)
        if augment != "none" and views < epochs:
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
            progress=observer.features,
        )


def load_inputs(spec: Spec, observer: Observer) -> Inputs:
    settings = spec.settings
    observer.stage(f"Reading {settings.data}")
    drawn = draw_shots(
        load_dataset(settings.data), shots=settings.shots, val_shots=settings.val_shots, seed=settings.seed
    )
    selection = select_images(drawn)
    if len(drawn.classes) < 4:
        half = "Each half has" if len(drawn.classes) == 2 else "The new half has"
        observer.note(f"{half} one class, and so scores 100 whatever the prompt. H needs four classes to mean much.")
    observer.stage(f"Loading {settings.backbone}")
    return Inputs(spec, selection, load_backbone(settings.backbone))
