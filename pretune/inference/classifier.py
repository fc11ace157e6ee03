"""A prompt together with the backbone that it was learned on, wherever that is now."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from pretune.backbone.compute import Compute, best_compute
from pretune.backbone.encoders import load_encoder
from pretune.backbone.image_tower import Clip
from pretune.backbone.int8 import int8_works
from pretune.backbone.loading import Backbone, ImageEncoder, load_backbone
from pretune.backbone.names import BACKBONE_NAME, INT8, LOCAL, BackboneIdentity
from pretune.backbone.ready import ready_backbone, ready_encoder
from pretune.config.definition import Descriptions
from pretune.data.classes import Classes, plain, tidy
from pretune.data.decoding import Decoded
from pretune.data.inspection import Picture
from pretune.data.pixel_range import Extent, PixelRules
from pretune.data.selection import unlabelled_warnings
from pretune.errors import InputError, UnusableImageError
from pretune.features.images import Images, ImageTowers
from pretune.features.needs import Needs
from pretune.features.reader import BATCH, Reader, View
from pretune.features.sentences import name_warnings
from pretune.features.texts import description_features
from pretune.inference.predictions import Prediction, PredictOptions
from pretune.model.ensemble import Ensemble
from pretune.model.prompt import Member, Prompt
from pretune.observer import Observer
from pretune.parts.core.arguments import Scored, Towers
from pretune.parts.core.registry import BUILT_IN, Registry
from pretune.parts.descriptions import USUAL_WEIGHT, reads_frozen_text_once_saved
from pretune.paths import user_path
from pretune.process import memory_limit

_BATCHES_AT_ONCE = 4


def matching_backbone(prompt: Prompt, given: str | None, observer: Observer) -> Backbone:
    """Load the given backbone or else the prompt's own, and refuse one with other weights."""
    name = _backbone_name(prompt, given)
    observer.stage(f"Loading {name}")
    backbone = load_backbone(name)
    if backbone.identity.fingerprint != prompt.backbone.fingerprint:
        raise InputError(
            f"This prompt was learned on the backbone {prompt.backbone.name} (weights "
            f"{prompt.backbone.fingerprint}), and means nothing to {name} (weights "
            f"{backbone.identity.fingerprint}). Give the first as the backbone, or learn a prompt on this one."
        )
    return backbone if prompt.clean_text else backbone.with_text_as_typed()


def matching_encoder(identity: BackboneIdentity, observer: Observer) -> ImageEncoder:
    """Load it at the revision that the prompt was fitted with."""
    observer.stage(f"Loading {identity.name}")
    encoder = load_encoder(identity.name, identity.revision)
    if encoder.identity.fingerprint != identity.fingerprint:
        raise InputError(
            f"The weights of {identity.name} are not those that this prompt was fitted with. Restore them."
        )
    return encoder


def quick_backbone(
    prompt: Prompt, given: str | None, registry: Registry, compute: Compute, observer: Observer
) -> Backbone:
    """Do the same, from the cache's ready copy if the prompt needs nothing of the images but their features."""
    every = prompt.all_parts_from(registry)
    is_changed = any(Needs.of_all(parts.needs()).has_large_forms or parts.replacements.changes for parts in every)
    is_plain = not (is_changed or registry.added)
    if not (is_plain and prompt.clean_text):
        return matching_backbone(prompt, given, observer)
    identity = replace(prompt.backbone, name=_backbone_name(prompt, given))
    return ready_backbone(identity, partial(matching_backbone, prompt, given, observer), compute)


def compute_for(prompt: Prompt, compute: Compute) -> Compute:
    """A prompt that was fitted on features in int8 gets the same, wherever that is fast."""
    is_wanted = prompt.precisions.image == INT8 and not compute.image_precision
    return replace(compute, image_precision=INT8) if is_wanted and compute.device == "cpu" and int8_works() else compute


def _backbone_name(prompt: Prompt, given: str | None) -> str:
    try:
        name = str(BACKBONE_NAME.parse(given or prompt.backbone.name))
    except InputError as error:
        raise InputError(f"backbone: {error}") from None
    if not name.startswith(LOCAL):
        return name
    folder = user_path(name.removeprefix(LOCAL))
    if not folder.is_dir():
        raise InputError(f"There is no backbone at {folder}. Say where that model is now: --backbone {LOCAL}PATH")
    return f"{LOCAL}{folder}"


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
        *,
        quick: bool = False,
    ) -> None:
        """The `descriptions` join the prompt's own, and replace them for the same class.

        A `quick` one keeps a copy of the backbone in the cache, and so starts sooner the next time.
        """
        prompt = _weighing_descriptions(prompt) if descriptions else prompt
        self._descriptions = descriptions
        self._labels = dict(zip(prompt.names, prompt.labels, strict=True))
        self.prompt, self.observer, self.compute = prompt, observer, compute_for(prompt, compute or best_compute())
        self._registry = registry
        prompt.all_parts_from(registry)  # a missing plugin should not wait for the backbone
        for remark in prompt.reservations(self.compute.precisions, registry):
            observer.note(remark)
        self.backbone = (
            quick_backbone(prompt, backbone, registry, self.compute, observer)
            if quick
            else matching_backbone(prompt, backbone, observer)
        )
        self.further: dict[str, ImageEncoder] = {}
        for key, identity in prompt.encoders.items():
            if identity.name.startswith(LOCAL) and not Path(identity.name.removeprefix(LOCAL)).is_dir():
                raise InputError(f"This prompt also reads {identity.name}, and that folder is gone. Put it back there.")
            load = partial(matching_encoder, identity, observer)
            self.further[key] = ready_encoder(identity, load, self.compute) if quick else load()
        self._tower = self.backbone.text.to(self.compute)
        self._trained = set(map(plain, prompt.trained_on))
        self._latest: tuple[list[str], Ensemble] | None = None

    def trained_on(self, name: str) -> bool | None:
        return plain(name) in self._trained if self.prompt.names else None

    @property
    def files_at_once(self) -> int:
        return _BATCHES_AT_ONCE * BATCH[self.compute.device]

    def file_logits(
        self,
        pictures: Sequence[Picture],
        names: list[str],
        rules: PixelRules | None = None,
        *,
        as_published: bool = False,
    ) -> Tensor:
        """Return [pictures, names] on the CPU. Without `rules`, images are read by the prompt's own."""
        scorer, batches = self._scorer(names), list[Tensor]()  # a name that is too long should not wait for the images
        reader = self._reader(rules or self.prompt.pixels, as_published)
        for first in range(0, len(pictures), self.files_at_once):
            self.observer.images("Classifying images", first, len(pictures))
            for images in self._read(pictures[first : first + self.files_at_once], reader, scorer.needs):
                batches += (self._logits(scored).cpu() for scored in scorer.scored(images))
        self.observer.images("Classifying images", len(pictures), len(pictures))
        return torch.cat(batches)

    def predict_files(
        self, batches: Iterable[list[Picture]], options: PredictOptions
    ) -> Iterator[tuple[str, Prediction]]:
        """Yield each picture's name and prediction, and keep nothing of the batches that are done."""
        scorer, reader = self._scorer(options.names), self._reader(self.prompt.pixels, as_published=False)

        def rows() -> Iterator[tuple[str, Prediction]]:
            extents = []
            for pictures in batches:
                extents += [picture.extent for picture in pictures if picture.extent]
                parts = self._read(pictures, reader, scorer.needs)
                predictions = (each for images in parts for each in self._predictions(scorer, images, options))
                yield from zip((picture.example.name for picture in pictures), predictions, strict=True)
            self._warn_of(extents)

        return rows()

    def predict_images(self, images: Iterable[Image.Image | Decoded], options: PredictOptions) -> list[Prediction]:
        extents: list[Extent | None] = []

        def seen(image: Image.Image | Decoded) -> Image.Image:
            try:
                if isinstance(image, Image.Image):
                    image = Decoded.of(image, self.prompt.pixels, may_change=False, memory=memory_limit())
            except UnusableImageError as error:
                raise InputError(f"Image {len(extents)} (counting from 0) cannot be used: {error}.") from None
            extents.append(image.extent)
            return image.seen(self.prompt.pixels)

        preprocess = self.backbone.image.preprocess.with_resize(self.prompt.resize)
        clips, predictions = (preprocess(seen(image))[None] for image in images), list[Prediction]()
        while batch := list(islice(clips, BATCH[self.compute.device])):
            scorer = self._scorer(options.names)
            predictions += self._predictions(scorer, self._encoded(batch, scorer.needs), options)
        self._warn_of(extents)
        return predictions

    def _reader(self, rules: PixelRules, as_published: bool) -> Reader:
        resize, frames = self.prompt.resize, self.prompt.frames
        return Reader(
            self.backbone.encoder,
            self.compute,
            resize,
            frames,
            as_published,
            rules,
            must_keep=False,
            further=self.further,
        )

    def _read(self, pictures: Sequence[Picture], reader: Reader, needs: Needs) -> Iterable[Images]:
        views = [*map(View, pictures)]
        if needs.has_large_forms:  # which serve once, and so stay out of the cache
            return (self._encoded(clips, needs) for clips in reader.clips(views))
        return reader.read([views], needs, lambda *_: None)

    def _encoded(self, clips: list[Clip], needs: Needs) -> Images:
        towers = ImageTowers.of(self.backbone.encoder, self.further)
        return Images.of_clips(clips, needs, towers, self.compute)

    def _warn_of(self, extents: Iterable[Extent | None]) -> None:
        for warning in unlabelled_warnings(extents, self.prompt.pixels):
            self.observer.note(warning)

    def _scorer(self, names: list[str]) -> Ensemble:
        if self._latest is None or self._latest[0] != names:
            for warning in name_warnings(names, self._tower.tokenizer):
                self.observer.note(warning)
            widths = {key: each.width for key, each in self.further.items()}
            towers = Towers(self._tower, self.backbone.image, further_widths=widths)
            self._latest = (list(names), Ensemble.of(self._described(names), names, towers, self._registry))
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

    def _logits(self, scored: Scored) -> Tensor:
        calibration, logits = self.prompt.calibration, scored.logits
        if logits.isnan().any():
            raise InputError(
                "The model's scores are not numbers, so its copy in the cache is probably damaged. "
                "Run 'pretune cache --clear', and then this command again."
            )
        return logits / calibration.temperature.item() if calibration else logits

    def _predictions(self, scorer: Ensemble, images: Images, options: PredictOptions) -> Iterator[Prediction]:
        names = options.names
        for scored in scorer.scored(images):
            rows = self._logits(scored).softmax(dim=1).cpu()
            for row, unknown in zip(rows, self._unknown(scored, options), strict=True):
                likeliest = row.argsort(descending=True, stable=True)[: options.top or 1].tolist()
                label, values = names[likeliest[0]], row.tolist()
                probabilities = {names[at]: values[at] for at in (likeliest if options.top else range(len(names)))}
                yield Prediction(label, probabilities, self.trained_on(label), probabilities[label], unknown)

    def _unknown(self, scored: Scored, options: PredictOptions) -> Sequence[bool | None]:
        calibration = self.prompt.calibration
        if not calibration or (scored.trained < 0).any():
            return [None] * len(scored.image)
        nearness = calibration.nearness(scored.image, scored.trained)
        return (nearness < calibration.threshold(options.false_alarms)).tolist()


def _weighing_descriptions(prompt: Prompt) -> Prompt:
    if not any(reads_frozen_text_once_saved(member.params) for member in prompt.members):
        raise InputError(
            "This prompt reads no frozen text when it predicts, so descriptions would change nothing. "
            "Train one with --set blend=true, or leave them out."
        )

    def weighing(member: Member) -> Member:
        weight = {"description_weight": member.params.get("description_weight") or USUAL_WEIGHT}
        return replace(member, params=member.params | weight) if reads_frozen_text_once_saved(member.params) else member

    return replace(prompt, members=[*map(weighing, prompt.members)])


def candidate_names(prompt: Prompt, given: Iterable[str] | None) -> list[str]:
    """Return the names to choose among, each once: those given, or all that the prompt was stored with."""
    if given is None and not prompt.names:
        raise InputError("This prompt was imported without class names. Give the classes, as in --classes cat,dog.")
    every = prompt.names if given is None else map(str, given)
    names = list(dict.fromkeys(tidy(name) for name in every if name.strip()))
    if len(names) < 2:
        raise InputError(f"At least two class names are needed to choose among, but got {names}. Give more.")
    return names
