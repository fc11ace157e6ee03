"""A prompt together with its backbone."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch
from PIL import Image
from torch import Tensor

from pretune.backbone.compute import Compute, best_compute
from pretune.backbone.image_tower import Clip
from pretune.config.descriptions import Descriptions
from pretune.data.classes import Classes, plain, tidy
from pretune.data.decoding import as_seen, extent_of
from pretune.data.inspection import Picture
from pretune.data.pixel_range import Extent, PixelScale
from pretune.data.problems import unlabelled_warnings
from pretune.errors import InputError
from pretune.features.images import Images
from pretune.features.reader import BATCH, Reader
from pretune.features.sentences import name_warnings
from pretune.features.texts import description_features
from pretune.features.views import View
from pretune.inference.backbone import matching_backbone
from pretune.model.saved import Prompt
from pretune.model.scorer import Scorer
from pretune.parts.core.arguments import Towers
from pretune.parts.core.registry import BUILT_IN, Registry
from pretune.parts.descriptions import USUAL_WEIGHT, reads_frozen_text_once_saved
from pretune.runs.observer import Observer

_AT_ONCE = 128


@dataclass(frozen=True)
class Prediction:
    """What a prompt makes of one image."""

    label: str
    probabilities: dict[str, float]
    """By class name, in the order of the classes."""
    trained: bool | None
    """Whether the prompt was trained on the label's class. One that was imported without names does not know."""


class Classifier:
    """Gives images their labels, among any class names."""

    def __init__(
        self,
        prompt: Prompt,
        backbone: str | None,
        observer: Observer,
        compute: Compute | None = None,
        registry: Registry = BUILT_IN,
        descriptions: Descriptions | None = None,
    ) -> None:
        """The `descriptions` join those that the prompt holds, and replace them for the same class."""
        prompt = _weighing_descriptions(prompt) if descriptions else prompt
        self._descriptions = descriptions
        self._labels = dict(zip(prompt.names, prompt.labels, strict=True))
        self.prompt, self.observer, self.compute = prompt, observer, compute or best_compute()
        self._registry = registry
        prompt.parts_from(registry)  # a missing plugin should not wait for the backbone
        self.backbone = matching_backbone(prompt, backbone, observer)
        self._tower = self.backbone.text.to(self.compute)
        self._trained = set(map(plain, prompt.trained_on))
        self._latest: tuple[list[str], Scorer] | None = None

    def trained_on(self, name: str) -> bool | None:
        return plain(name) in self._trained if self.prompt.names else None

    def file_logits(
        self, pictures: Sequence[Picture], names: list[str], scale: PixelScale = None, *, as_published: bool = False
    ) -> Tensor:
        """Return [pictures, names] on the CPU. Without a `scale`, deep images are read by the prompt's own."""
        scale = scale or self.prompt.pixel_range
        scorer = self._scorer(names)  # a name that is too long should not wait for the images
        reader = Reader(self.backbone, self.compute, self.prompt.resize, self.prompt.frames, as_published, scale)
        views, needs = [*map(View, pictures)], scorer.needs
        if not scorer.works_on_each_image:
            [images] = reader.read([views], needs, partial(self.observer.images, "Encoding images"))
            return torch.cat([*scorer.logits(images)]).cpu()
        if needs.has_large_forms:  # which serve once, and so stay out of the cache
            parts = (Images.of_clips(each, needs, self.backbone.image, self.compute) for each in reader.clips(views))
        else:
            groups = (views[first : first + _AT_ONCE] for first in range(0, len(views), _AT_ONCE))
            parts = (reader.read([group], needs, lambda *_: None)[0] for group in groups)
        batches, done = list[Tensor](), 0
        self.observer.images("Classifying images", done, len(views))
        for images in parts:
            batches += scorer.logits(images)
            done += len(images)
            self.observer.images("Classifying images", done, len(views))
        return torch.cat(batches).cpu()

    def predict_files(self, pictures: Sequence[Picture], names: list[str]) -> list[Prediction]:
        self._warn_of(picture.extent for picture in pictures)
        return list(self._predictions(self.file_logits(pictures, names), names))

    def predict_images(self, images: Iterable[Image.Image], names: list[str]) -> list[Prediction]:
        preprocess = self.backbone.image.preprocess.with_resize(self.prompt.resize)
        extents: list[Extent | None] = []

        def clip_of(image: Image.Image) -> Clip:
            extents.append(extent_of(image))
            return preprocess(as_seen(image, self.prompt.pixel_range))[None]

        clips, predictions = map(clip_of, images), list[Prediction]()
        while batch := list(islice(clips, BATCH[self.compute.device])):
            scorer = self._scorer(names)
            for logits in scorer.logits(Images.of_clips(batch, scorer.needs, self.backbone.image, self.compute)):
                predictions += self._predictions(logits, names)
        self._warn_of(extents)
        return predictions

    def _warn_of(self, extents: Iterable[Extent | None]) -> None:
        for warning in unlabelled_warnings(extents, self.prompt.pixel_range):
            self.observer.note(warning)

    def _scorer(self, names: list[str]) -> Scorer:
        if self._latest is None or self._latest[0] != names:
            for warning in name_warnings(names, self._tower.tokenizer):
                self.observer.note(warning)
            towers = Towers(self._tower, self.backbone.image)
            self._latest = (list(names), self._described(names).scorer(names, towers, self._registry))
        return self._latest[1]

    def _described(self, names: list[str]) -> Prompt:
        if not self._descriptions:
            return self.prompt
        own = [self._labels.get(name, name) for name in names]
        classes = Classes(names, [*range(len(names))], own, 0)
        for warning in self._descriptions.warnings(classes, besides=self.prompt.described):
            self.observer.note(warning)
        features = description_features(self._descriptions.of(classes), self._tower)
        return replace(self.prompt, described={**self.prompt.described, **features})

    def _predictions(self, logits: Tensor, names: list[str]) -> Iterator[Prediction]:
        for row in logits.softmax(dim=1).cpu():
            label = names[int(row.argmax())]
            yield Prediction(label, dict(zip(names, row.tolist(), strict=True)), self.trained_on(label))


def _weighing_descriptions(prompt: Prompt) -> Prompt:
    if not reads_frozen_text_once_saved(prompt.params):
        raise InputError(
            "This prompt reads no frozen text when it predicts, so descriptions would change nothing. "
            "Train one with --set blend=true, or leave them out."
        )
    weight = prompt.params.get("description_weight") or USUAL_WEIGHT
    return replace(prompt, params=prompt.params | {"description_weight": weight})


def candidate_names(prompt: Prompt, given: Iterable[str] | None) -> list[str]:
    """Return the names to choose among, each once: those given, or all that the prompt was stored with."""
    if given is None and not prompt.names:
        raise InputError("This prompt was imported without class names. Give the classes, as in --classes cat,dog.")
    every = prompt.names if given is None else map(str, given)
    names = list(dict.fromkeys(tidy(name) for name in every if name.strip()))
    if len(names) < 2:
        raise InputError(f"At least two class names are needed to choose among, but got {names}. Give more.")
    return names
