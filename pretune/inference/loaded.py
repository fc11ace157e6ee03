"""A prompt as Python programs use it. Every name here without an underscore is public."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import cast

from PIL import Image
from torch import Tensor

from pretune.backbone.compute import compute_on
from pretune.backbone.text_tower import TextTower
from pretune.config.definition import Descriptions
from pretune.data.inspection import Picture, faults
from pretune.errors import InputError, bullets
from pretune.inference.assessment import Assessment, assess, select_test_images
from pretune.inference.classifier import Classifier, candidate_names
from pretune.inference.inputs import open_pictures
from pretune.inference.locating import held_out_answers, load_saved
from pretune.inference.predictions import Prediction, PredictOptions, evaluation_definition, false_alarm_rate
from pretune.observer import Observer
from pretune.parts.core.part import Part
from pretune.parts.core.registry import Registry
from pretune.paths import user_path


@dataclass(frozen=True)
class Word:
    """A token of the vocabulary, and how far it lies from a context vector."""

    word: str
    """The token, as text."""
    distance: float
    """The Euclidean distance from its embedding to the vector."""


def nearest_words(context: Tensor, tower: TextTower, count: int) -> list[list[Word]]:
    """Return so many words for each context vector, the nearest first."""
    embeddings, rows = tower.weights["tokens"], []
    for vector in context:
        distances, tokens = (embeddings - vector).norm(dim=1).topk(min(count, len(embeddings)), largest=False)
        spellings = map(tower.tokenizer.spell, tokens.tolist())
        rows.append([Word(word, round(far, 4)) for word, far in zip(spellings, distances.tolist(), strict=True)])
    return rows


class LoadedPrompt:
    """A prompt with its backbone, ready to use."""

    def __init__(
        self,
        prompt: str | Path,
        backbone: str | None,
        parts: Sequence[type[Part]] = (),
        descriptions: str | Path | None = None,
        device: str = "auto",
    ) -> None:
        self._saved, registry = load_saved(prompt, _Warner().note), Registry(passed=parts)
        self._path = user_path(prompt).absolute()
        sentences = Descriptions.read(user_path(descriptions)) if descriptions else None
        compute = compute_on(device, _Warner().note)
        self._classifier = Classifier(self._saved, backbone, _Warner(), compute, registry, sentences, quick=True)

    @property
    def classes(self) -> list[str]:
        """The names that `predict` chooses among by default."""
        return list(dict.fromkeys(self._saved.names))

    def predict(
        self,
        images: Iterable[Image.Image | str | Path],
        classes: Iterable[str] | None = None,
        *,
        top: int | None = None,
        false_alarms: float | None = None,
    ) -> list[Prediction]:
        """Classify PIL images, or image and video files by their paths, among any class names."""
        if isinstance(images, Image.Image | str | Path) or isinstance(classes, str):
            raise InputError("predict takes lists, as in predict([image], ['cat', 'dog']).")
        options = PredictOptions(
            candidate_names(self._saved, classes), top, false_alarm_rate(false_alarms, self._saved)
        )
        classifier, predictions = self._classifier, []
        for are_open, run in groupby(images, lambda image: isinstance(image, Image.Image)):
            if are_open:
                predictions += classifier.predict_images(cast(Iterable[Image.Image], run), options)
            else:
                batches = _opened(run, classifier.files_at_once)
                predictions += [prediction for _, prediction in classifier.predict_files(batches, options)]
        return predictions

    def evaluate(
        self, data: str | Path, *, overrides: Mapping[str, object] | None = None, all_images: bool = False
    ) -> Assessment:
        """Score the prompt on labelled images, as `pretune evaluate` does. `overrides` takes the keys of `--set`."""
        definition = evaluation_definition(data, overrides or {})
        selection = select_test_images(self._saved, definition, _Warner(), all_images=all_images)
        return assess(self._classifier, selection, None if all_images else held_out_answers(self._path))

    def explain(self, top: int = 5) -> list[list[Word]]:
        """Return the nearest words of each context vector. Of an ensemble, the first member with any stands."""
        if top < 1:
            raise InputError(f"top is {top}, but it counts words. Give 1 or more.")
        return nearest_words(self._saved.with_vectors.tensors["context"], self._classifier.backbone.text, top)


class _Warner(Observer):
    """Turns notes into Python's warnings."""

    def note(self, text: str) -> None:
        warnings.warn(text, stacklevel=2)


def _opened(paths: Iterator[object], size: int) -> Iterator[list[Picture]]:
    while batch := [*map(_file_name, islice(paths, size))]:
        pictures = open_pictures(batch)
        if broken := faults(pictures):
            raise InputError(f"These images cannot be read. Restore them, or leave them out:{bullets(broken)}")
        yield pictures


def _file_name(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"predict takes PIL images and paths, but got a {type(path).__name__}. Give one of those.")
    file = user_path(Path(path))
    if file.is_dir():
        raise InputError(f"{path} is a folder, and predict gives one answer for each entry. Give its files.")
    return str(file)
