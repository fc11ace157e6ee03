"""A finished prompt, and its file: safetensors with one tensor, `context`, and JSON in the metadata."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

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
    """The `base` names, which it was trained on, and the `new` ones."""
    resize: str

    def class_features(self, tower: TextTower, classes: Sequence[str]) -> Tensor:
        """Return unit text features [classes, width] for any class names."""
        chunks = tower.prepare(prompt_sentences(self.params, classes, tower.tokenizer))
        return functional.normalize(tower.encode(chunks, self.context.to(tower.compute.device)), dim=-1)

    def to_bytes(self) -> bytes:
        metadata = {
            "format_version": FORMAT_VERSION,
            "backbone": asdict(self.backbone),
            "params": self.params,
            "classes": self.classes,
            "preprocess": {"resize": self.resize},
        }
        tensors = {"context": self.context.cpu().contiguous()}
        return safetensors.torch.save(tensors, {key: json.dumps(value) for key, value in metadata.items()})

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = {key: json.loads(value) for key, value in (file.metadata() or {}).items()}
                if metadata["format_version"] <= FORMAT_VERSION:
                    return cls(
                        file.get_tensor("context"),
                        metadata["params"],
                        BackboneIdentity(**metadata["backbone"]),
                        metadata["classes"],
                        metadata["preprocess"]["resize"],
                    )
        except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise InputError(
                f"{path} is not a whole prompt file ({cause_of(error)}). Give a prompt.safetensors that pretune wrote."
            ) from error
        raise InputError(f"{path} has format {metadata['format_version']}, from a newer pretune. Upgrade to read it.")
