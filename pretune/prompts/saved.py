"""A finished prompt, and its file: safetensors, with JSON in the metadata."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from pydantic import TypeAdapter
from torch import Tensor

from pretune.backbone.image_tower import ImageTower
from pretune.backbone.names import BackboneIdentity
from pretune.backbone.text_tower import TextTower
from pretune.data.pixel_range import EACH, PixelScale
from pretune.errors import InputError, cause_of
from pretune.prompts.model import Learned
from pretune.prompts.parameter import Params
from pretune.prompts.requirements import widths_of
from pretune.prompts.scorer import Scorer
from pretune.prompts.sentences import prompt_sentences

FORMAT_VERSION = 2
_PREPARATION_OF_FORMAT_1 = {"clean_text": False, "pixel_range": EACH}


@dataclass(frozen=True)
class Prompt:
    tensors: dict[str, Tensor]
    """Those of `Learned`."""
    params: Params
    backbone: BackboneIdentity
    classes: dict[str, list[str]]
    """The `base` names and the `new` ones."""
    labels: list[str]
    """What the data called the base and then the new classes."""
    resize: str
    frames: int
    select_on: str = "none"
    """That of the search that it comes from."""
    clean_text: bool = True
    """Whether it was trained on text that was cleaned as the backbone's makers do."""
    pixel_range: PixelScale = None
    """That of its data's images of more than 8 bits, if there were any."""

    @property
    def names(self) -> list[str]:
        return [*self.classes["base"], *self.classes["new"]]

    @property
    def trained_on(self) -> list[str]:
        return [] if self.params["method"] == "zeroshot" else self.classes["base"]

    def scorer(self, classes: Sequence[str], text: TextTower, image: ImageTower) -> Scorer:
        """Return the prompt on any class names."""
        learned = Learned.of_tensors(self.tensors, self.params, widths_of(text, image), text.compute.device)
        tokenizer = text.tokenizer if self.clean_text else text.tokenizer.as_typed()
        sentences = prompt_sentences(self.params, classes, tokenizer)
        return Scorer(learned, self.params, text.prepare(sentences), text, image)

    def to_bytes(self) -> bytes:
        tensors = {name: tensor.contiguous() for name, tensor in self.tensors.items()}
        metadata = {
            "format_version": FORMAT_VERSION,
            "backbone": asdict(self.backbone),
            "params": self.params,
            "classes": self.classes,
            "labels": self.labels,
            "preprocess": {
                "resize": self.resize,
                "frames": self.frames,
                "clean_text": self.clean_text,
                "pixel_range": self.pixel_range,
            },
            "select_on": self.select_on,
        }
        metadata["checksum"] = _checksum(tensors, metadata)
        return safetensors.torch.save(tensors, {key: json.dumps(value) for key, value in metadata.items()})

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safetensors.safe_open(path, "pt") as file:
                stored = file.metadata() or {}
                if "format_version" not in stored:
                    raise ValueError("it lacks pretune's metadata")
                if (version := json.loads(stored["format_version"])) <= FORMAT_VERSION:
                    metadata = {key: json.loads(value) for key, value in stored.items()}
                    tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
                    if metadata.pop("checksum", None) != _checksum(tensors, metadata):
                        raise ValueError("its checksum does not match")
                    preparation = (_PREPARATION_OF_FORMAT_1 if version == 1 else {}) | metadata["preprocess"]
                    return cls(
                        tensors,
                        metadata["params"],
                        BackboneIdentity(**metadata["backbone"]),
                        metadata["classes"],
                        metadata["labels"],
                        preparation["resize"],
                        preparation["frames"],
                        metadata["select_on"],
                        preparation["clean_text"],
                        TypeAdapter(PixelScale).validate_python(preparation["pixel_range"]),
                    )
        except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise InputError(
                f"{path} is damaged, or is not a prompt file ({cause_of(error)}). "
                "Give a prompt.safetensors as pretune wrote it."
            ) from error
        raise InputError(f"{path} has format {version}, from a newer pretune. Upgrade to read it.")


def _checksum(tensors: dict[str, Tensor], metadata: dict[str, Any]) -> str:
    """safetensors notices a file that is cut short, but not one whose bytes have changed."""
    context, others = tensors["context"], sorted(tensors.keys() - {"context"})
    described = json.dumps([metadata, context.shape, *([name, tensors[name].shape] for name in others)], sort_keys=True)
    contents = (tensors[name].numpy().tobytes() for name in ("context", *others))
    return hashlib.sha256(b"".join([described.encode(), *contents])).hexdigest()
