"""From a backbone's name to its two towers, or to one message that says why not."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import huggingface_hub
import torch
from huggingface_hub.errors import EntryNotFoundError
from torch import Tensor, nn

from pretune.backbone.image_tower import ImageTower
from pretune.backbone.names import HUB, LOCAL, BackboneIdentity
from pretune.backbone.text_tower import TextTower
from pretune.backbone.transformer import Anatomy
from pretune.errors import InputError, cause_of

_OPEN_CLIP_CONFIG, _TRANSFORMERS_CONFIG = "open_clip_config.json", "config.json"


class UnsupportedModelError(Exception):
    """The model is of a kind that pretune cannot prompt. The message says in what way."""


@dataclass(frozen=True)
class StockModel:
    """A library's own model beside the towers that were made of it, so that they can be checked against it."""

    model: nn.Module
    text: TextTower
    image: ImageTower
    encode_text: Callable[[str], Tensor]
    """The library's own way from a sentence to its feature, against which `text` is checked."""
    text_anatomy: Anatomy
    revision: str | None = None

    def overwrite(self, weights: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Write the `image` and `text` towers' changed weights into the library's model."""
        self.text_anatomy.overwrite(weights.get("text", {}))
        if "image" in weights:
            assert self.image.blocks
            self.image.blocks.anatomy(self.image.module).overwrite(weights["image"])


@dataclass(frozen=True)
class ImageEncoder:
    """A frozen model that gives each image a feature: a backbone's image tower, or a further one beside it."""

    identity: BackboneIdentity
    tower: ImageTower
    width: int


@dataclass(frozen=True)
class Backbone:
    """A frozen vision-language model, loaded and checked, as the two towers that pretune prompts."""

    identity: BackboneIdentity
    text: TextTower
    image: ImageTower

    @property
    def encoder(self) -> ImageEncoder:
        return ImageEncoder(self.identity, self.image, self.text.feature_width)

    def with_text_as_typed(self) -> Self:
        return replace(self, text=replace(self.text, tokenizer=self.text.tokenizer.as_typed()))


def load_backbone(name: str) -> Backbone:
    try:
        with without_logging(), torch.random.fork_rng(devices=[]):
            stock = _load_stock(name)
            _check_against_library(stock)
    except InputError:
        raise
    except UnsupportedModelError as error:
        raise InputError(
            f"The backbone '{name}' is not supported: {error}. "
            "Use a model with CLIP's or SigLIP's text tower, such as ViT-B-16:openai."
        ) from error
    except Exception as error:  # the libraries raise a dozen types, bare Exception among them
        raise InputError(_failure_message(name, error)) from error
    return Backbone(BackboneIdentity(name, _fingerprint(stock), stock.revision), stock.text, stock.image)


def save_backbone(name: str, folder: Path, changed: Mapping[str, Mapping[str, torch.Tensor]] = {}) -> None:
    """Write all that `local-dir:` needs to load this backbone without a network, with any towers' changed weights."""
    with without_logging(), torch.random.fork_rng(devices=[]):
        if source := _transformers_folder(name):
            from pretune.backbone.from_transformers import save_transformers

            save_transformers(source, folder, changed)
        else:
            from pretune.backbone.from_open_clip import save_open_clip

            save_open_clip(name, folder, changed)


def _load_stock(name: str) -> StockModel:
    # Each library takes seconds to import, so only the one that is needed is.
    if folder := _transformers_folder(name):
        from pretune.backbone.from_transformers import load_transformers

        return replace(load_transformers(folder), revision=revision_of(folder / _TRANSFORMERS_CONFIG))
    from pretune.backbone.from_open_clip import load_open_clip

    return load_open_clip(name)


def _transformers_folder(name: str) -> Path | None:
    """Return where the checkpoint lies, or `None` if it is open_clip's."""
    if name.startswith(LOCAL):
        folder = Path(name.removeprefix(LOCAL))
        if (folder / _OPEN_CLIP_CONFIG).is_file():
            return None
        if not (folder / _TRANSFORMERS_CONFIG).is_file():
            raise FileNotFoundError(f"{folder} holds neither {_OPEN_CLIP_CONFIG} nor {_TRANSFORMERS_CONFIG}")
        return folder
    if name.startswith(HUB):
        repository = name.removeprefix(HUB)
        try:
            huggingface_hub.hf_hub_download(repository, _OPEN_CLIP_CONFIG)
        except EntryNotFoundError:
            return _download_transformers(repository)
    return None


def _download_transformers(repository: str) -> Path:
    """Fetch the files here: given a name, transformers may also call a service that converts checkpoints."""
    config = Path(huggingface_hub.hf_hub_download(repository, _TRANSFORMERS_CONFIG))
    from pretune.backbone.from_transformers import supported_type

    supported_type(config)
    patterns = ["*.json", "*.txt", "*.model", "model*.safetensors"]
    folder = Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns))
    if not any(folder.glob("model*.safetensors")):
        huggingface_hub.snapshot_download(repository, allow_patterns=["pytorch_model*.bin"])
    return folder


def _check_against_library(stock: StockModel) -> None:
    """Catch any variant of the text tower that the loaders do not know, before it gives wrong results."""
    sentence, text = "a photo of a small dog.", stock.text
    expected = stock.encode_text(sentence)
    actual = text.encode(text.prepare([text.tokenizer.encode(sentence)]))[0]
    if not (actual - expected).norm() <= 1e-3 * expected.norm():
        raise UnsupportedModelError("its text tower does not compute what CLIP's or SigLIP's would")


def _fingerprint(stock: StockModel) -> str:
    # Sorted and nameless, so that a library may rename or reorder its modules.
    digests = sorted(hashlib.sha256(weight.contiguous().numpy().data).digest() for weight in stock.model.parameters())
    return hashlib.sha256(b"".join([stock.text.activation.encode(), *digests])).hexdigest()[:16]


def revision_of(file: str | Path) -> str | None:
    """The hub's cache keeps each file in a folder that is named after its commit."""
    folder = Path(file).parent
    return folder.name if folder.parent.name == "snapshots" else None


def _failure_message(name: str, error: Exception) -> str:
    if name.startswith(LOCAL):
        return (
            f"The backbone '{name}' could not be loaded: {cause_of(error)}. Give a folder with a whole checkpoint "
            "in open_clip's or transformers' format: its configuration, weights, tokenizer and image settings."
        )
    return download_failure(f"The backbone '{name}'", error)


def download_failure(subject: str, error: Exception) -> str:
    root: BaseException = error
    while earlier := root.__cause__ or root.__context__:
        root = earlier
    return (
        f"{subject} could not be downloaded or loaded ({cause_of(root)}). Check its name and your "
        "connection to huggingface.co, and set HF_TOKEN if the model is gated. "
        f"Without a network, copy the model to this machine and name it as {LOCAL}PATH."
    )


@contextmanager
def without_logging() -> Iterator[None]:
    """The libraries log each failure several times before they raise it."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)
