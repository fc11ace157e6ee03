"""A prompt as Python programs use it. Every name here without an underscore is public."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from PIL import Image

from pretune.config.descriptions import Descriptions
from pretune.errors import InputError
from pretune.inference.assessment import Assessment, assess, select_test_images
from pretune.inference.classifier import Classifier, Prediction, candidate_names
from pretune.inference.locating import load_saved
from pretune.inference.nearest import Word, nearest_words
from pretune.inference.settings import evaluation_spec
from pretune.parts.core.part import Part
from pretune.parts.core.registry import Registry
from pretune.paths import user_path
from pretune.runs.observer import Observer


class LoadedPrompt:
    """A prompt with its backbone, ready to use."""

    def __init__(
        self,
        prompt: str | Path,
        backbone: str | None,
        parts: Sequence[type[Part]] = (),
        descriptions: str | Path | None = None,
    ) -> None:
        self._saved, registry = load_saved(prompt), Registry(passed=parts)
        sentences = Descriptions.read(user_path(descriptions)) if descriptions else None
        self._classifier = Classifier(self._saved, backbone, _Warner(), registry=registry, descriptions=sentences)

    @property
    def classes(self) -> list[str]:
        """The names that `predict` chooses among by default."""
        return list(dict.fromkeys(self._saved.names))

    def predict(self, images: Iterable[Image.Image], classes: Iterable[str] | None = None) -> list[Prediction]:
        """Classify PIL images, among any class names."""
        if isinstance(images, Image.Image | str | Path) or isinstance(classes, str):
            raise InputError("predict takes lists, as in predict([image], ['cat', 'dog']).")
        return self._classifier.predict_images(map(_checked, images), candidate_names(self._saved, classes))

    def evaluate(
        self, data: str | Path, *, overrides: Mapping[str, object] | None = None, all_images: bool = False
    ) -> Assessment:
        """Score the prompt on labelled images, as `pretune evaluate` does. `overrides` takes the keys of `--set`."""
        spec = evaluation_spec(data, overrides or {})
        return assess(self._classifier, select_test_images(self._saved, spec, _Warner(), all_images=all_images))

    def explain(self, top: int = 5) -> list[list[Word]]:
        """Return the nearest words of each context vector."""
        if top < 1:
            raise InputError(f"top is {top}, but it counts words. Give 1 or more.")
        return nearest_words(self._saved.tensors["context"], self._classifier.backbone.text, top)


class _Warner(Observer):
    """Turns notes into Python's warnings."""

    def note(self, text: str) -> None:
        warnings.warn(text, stacklevel=2)


def _checked(image: object) -> Image.Image:
    if not isinstance(image, Image.Image):
        raise InputError(f"predict takes PIL images, but got a {type(image).__name__}. Use PIL.Image.open(path).")
    return image
