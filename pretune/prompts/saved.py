"""A finished prompt, and its file: safetensors with one tensor, `context`, and JSON in the metadata."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from torch import Tensor
from torch.nn import functional

from pretune.backbone.names import BackboneIdentity
from pretune.backbone.text_tower import TextTower
from pretune.errors import InputError, cause_of
from pretune.prompts.parameter import Params
from pretune.prompts.sentences import prompt_sentences

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Prompt:
    context: Tensor
    """[context_length, width], with the encoder folded in. Zero-shot's has no rows."""
    params: Params
    backbone: BackboneIdentity
    classes: dict[str, list[str]]
    """The `base` names and the `new` ones."""
    resize: str
    labels: list[str]
    """What the data called the base and then the new classes."""

    @property
    def names(self) -> list[str]:
        return [*self.classes["base"], *self.classes["new"]]

    @property
    def trained_on(self) -> list[str]:
        return [] if self.params["method"] == "zeroshot" else self.classes["base"]

    def class_features(self, tower: TextTower, classes: Sequence[str]) -> Tensor:
        """Return unit text features [classes, width] for any class names."""
        chunks = tower.prepare(prompt_sentences(self.params, classes, tower.tokenizer))
        return functional.normalize(tower.encode(chunks, self.context.to(tower.compute.device)), dim=-1)

    def to_bytes(self) -> bytes:
        context = self.context.cpu().contiguous()
        metadata = {
            "format_version": FORMAT_VERSION,
            "backbone": asdict(self.backbone),
            "params": self.params,
            "classes": self.classes,
            "labels": self.labels,
            "preprocess": {"resize": self.resize},
        }
        metadata["checksum"] = _checksum(context, metadata)
        return safetensors.torch.save({"context": context}, {key: json.dumps(value) for key, value in metadata.items()})

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safetensors.safe_open(path, "pt") as file:
                stored = file.metadata() or {}
                if "format_version" not in stored:
                    raise ValueError("it lacks pretune's metadata")
                if (version := json.loads(stored["format_version"])) <= FORMAT_VERSION:
                    metadata = {key: json.loads(value) for key, value in stored.items()}
                    context = file.get_tensor("context")
                    if metadata.pop("checksum", None) != _checksum(context, metadata):
                        raise ValueError("its checksum does not match")
                    return cls(
                        context,
                        metadata["params"],
                        BackboneIdentity(**metadata["backbone"]),
                        metadata["classes"],
                        metadata["preprocess"]["resize"],
                        metadata["labels"],
                    )
        except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise InputError(
                f"{path} is damaged, or is not a prompt file ({cause_of(error)}). "
                "Give a prompt.safetensors as pretune wrote it."
            ) from error
        raise InputError(f"{path} has format {version}, from a newer pretune. Upgrade to read it.")


def _checksum(context: Tensor, metadata: dict[str, Any]) -> str:
    """safetensors notices a file that is cut short, but not one whose bytes have changed."""
    described = json.dumps([metadata, context.shape], sort_keys=True).encode()
    return hashlib.sha256(described + context.numpy().tobytes()).hexdigest()
