"""What runs inside MLflow: the loader module of an exported model."""

import base64
import logging
import re
import threading
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException
from PIL import UnidentifiedImageError

from pretune.backbone.names import BUNDLED_ENCODER, LOCAL
from pretune.data.decoding import Decoded, open_image
from pretune.data.pixel_range import PixelRules
from pretune.errors import InputError, UnusableImageError, cause_of
from pretune.inference.classifier import Classifier, candidate_names
from pretune.inference.predictions import PredictOptions
from pretune.model.prompt import Prompt
from pretune.observer import Observer
from pretune.parts.core.plugins import Plugin
from pretune.parts.core.registry import Registry
from pretune.process import memory_limit

BUNDLED = "backbone"
"""The folder beside the prompt that holds a bundled backbone."""

PLUGINS = "plugins"
"""The folder beside the prompt that holds the files of its own parts."""

_DATA_URL = re.compile(r"\A\s*data:[^,]*;base64,", re.IGNORECASE)


class _Logger(Observer):
    """Puts notes into the server's log, since a response has no place for them."""

    def note(self, text: str) -> None:
        logging.getLogger(__name__).warning(text)


class _Model:
    """What MLflow calls `predict` on."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        # Each request has a thread, and a classifier holds the text features of one list of names at a time.
        self._turn = threading.Lock()

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> list[dict[str, Any]]:
        images = (_image(row, text, self._classifier.prompt.pixels) for row, text in enumerate(model_input["image"]))
        try:
            names = candidate_names(self._classifier.prompt, (params or {}).get("classes"))
            with self._turn:
                return [*map(asdict, self._classifier.predict_images(images, PredictOptions(names)))]
        except InputError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None


def _load_pyfunc(data_path: str, model_config: Mapping[str, str] | None = None) -> _Model:
    """MLflow calls this by its name."""
    file = Path(data_path)
    prompt, bundled = Prompt.load(file), file.with_name(BUNDLED)
    if not model_config:
        places = enumerate(prompt.encoders.items())
        copies = {
            key: replace(each, name=f"{LOCAL}{bundled / BUNDLED_ENCODER.format(at)}") for at, (key, each) in places
        }
        prompt = replace(prompt, encoders=copies)
    backbone = model_config["backbone"] if model_config else f"{LOCAL}{bundled}"
    registry = Registry([Plugin.read(each) for each in sorted(file.with_name(PLUGINS).glob("*")) if each.is_file()])
    return _Model(Classifier(prompt, backbone, _Logger(), registry=registry))


def _image(row: int, text: object, rules: PixelRules) -> Decoded:
    def refusal(fault: str) -> InputError:
        return InputError(
            f"Row {row} (counting from 0) {fault}. Send an image file's bytes as base64, or as a data: URL."
        )

    if not isinstance(text, str) or not text:
        raise refusal("has no image")
    try:
        file = base64.b64decode("".join(_DATA_URL.sub("", text).split()), validate=True)
    except ValueError:
        raise refusal("is not base64") from None
    try:
        return Decoded.of(open_image(file), rules, memory=memory_limit())
    except UnidentifiedImageError:
        raise refusal("is not an image") from None
    except UnusableImageError as error:
        raise InputError(f"Row {row} (counting from 0) cannot be used: {error}.") from None
    except MemoryError:
        raise
    except Exception as error:  # decoders raise nearly every type on a damaged file
        raise refusal(f"cannot be decoded ({cause_of(error)})") from None
