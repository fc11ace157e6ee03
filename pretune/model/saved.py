"""A prompt file is a safetensors file, with JSON in its metadata.

Encoders and the maps of coupled vision prompts see neither images nor classes, so the file holds only the vectors that
they give. It has these tensors, and a file with any other is refused.

- `context` has the shape `[context_length, width]`. For a method without a context, it has no rows.
- `deep` is there if `depth` is above 1, and has the shape `[depth - 1, context_length, width]`.
- `vision` is there with vision prompts, and has the shape `[depth, context_length, vision width]`.
- `fusion.*`, `tcp.*`, `tuning.*`, `temporal.*` and `head.*` are the weights of those parts. What a head was fitted to
  is under `head.fitted.*`. A plugin's fusion or head has its weights under its family, or else under its name.
- `calibration.*` belongs to a classifier. It has the `temperature`, and the `examples`, `labels`, `handicaps` and
  `usual_nearness` by which unknown images are told. Its `marks` are short hashes of the images that it was fitted on.
- `described` is there with descriptions. It has a unit feature for each class that the metadata's `described` lists.

The metadata has these keys, and each value is JSON.

- `format_version` is 3. Formats 1 and 2 are read too.
- `backbone` has the model's `name`, and its `fingerprint`, which is a hash of the weights.
- `params` has the run's parameters, with the chosen values in place of `auto`. Among them, `init`, `class_position` and
  `template` say how to build [the sentence](#the-context).
- `classes` has the `base` names and the `new` names.
- `labels` has what the data called those classes, in the same order.
- `preprocess` has the settings `resize`, `frames`, `deep_colour` and `fourth_band`. Its `clean_text` says whether text
  is cleaned as the backbone's makers do. Its `pixel_range` is two numbers, `null` or `each`. In a file that lacks the
  last four, they are `false`, `alpha`, `false` and `each`.
- `grouping` has the settings that split its data: `near_copies`, `stratify`, `literal`, and the
  `level` and `column` of groups.
- `select_on` says what the prompt was chosen on, or is `none`.
- `precision` is that of the frozen towers when it was trained and scored. An imported or an older prompt lacks it.
- `parts` names the parts that run in prediction, as in `{"fusion": "add"}`. In a file without it, `params` tells.
- `code` identifies each of those parts that is the user's own. It has the name and the `digest` of its `plugin`, the
  digests of the user's `modules` that this imports, and those of the class as `compiled` by that version of `python`.
- `checksum` is a SHA-256 over the other values and the tensors.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import Tensor

from pretune.backbone.names import BackboneIdentity
from pretune.data.dataset import UNGROUPED, Grouping
from pretune.data.pixel_range import EACH, USUAL_RULES, PixelRules
from pretune.errors import InputError, cause_of, some
from pretune.features.texts import Described
from pretune.model.calibration import Calibration
from pretune.model.candidates import Candidates
from pretune.model.model import Model, fitted_names
from pretune.model.scorer import Scorer
from pretune.parts.core.arguments import Towers, Vectors
from pretune.parts.core.parameter import Params
from pretune.parts.core.part import Parts
from pretune.parts.core.part_code import PartCode
from pretune.parts.core.registry import BUILT_IN, Registry

FORMAT_VERSION = 3
# What the formats meant before they had these keys.
_UNSTATED_PREPARATION = {"clean_text": False, "pixel_range": EACH, "deep_colour": False, "fourth_band": "alpha"}
_VECTORS = [each.name for each in fields(Vectors)]
_DESCRIBED = "described"


@dataclass(frozen=True)
class Prompt:
    """What was learned, and all that it takes to use it on other images and classes."""

    tensors: dict[str, Tensor]
    """Those of `Model.tensors`."""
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
    pixels: PixelRules = USUAL_RULES
    """Their range is that of its data's images of more than 8 bits, if there were any."""
    parts: dict[str, str] = field(default_factory=dict)
    """The names of the parts that inference must run, by their keys."""
    described: Described = field(default_factory=dict)
    calibration: Calibration | None = None
    """Only a cross-validated classifier has one."""
    grouping: Grouping = field(default_factory=Grouping)
    """How its data was split, so that `evaluate` can find the same test images."""
    precision: str | None = None
    """That in which it was trained and scored, if that is known."""
    code: dict[str, PartCode] = field(default_factory=dict)
    """That of the user's own among its `parts`, by their keys."""

    @property
    def names(self) -> list[str]:
        return [*self.classes["base"], *self.classes["new"]]

    @property
    def trained_on(self) -> list[str]:
        return [] if self.params["method"] == "zeroshot" else self.classes["base"]

    def parts_from(self, registry: Registry) -> Parts:
        """Return its parts, or refuse unless those that inference must run are there, with the code that they had."""
        parts = registry.parts_of(self.params)
        found, given = parts.for_inference().names(), registry.code_of(parts)
        for key, name in self.parts.items():
            if found.get(key) != name or (key in self.code and key not in given):
                origin = (
                    f"came from {self.code[key].origin}" if key in self.code else "is not among pretune's own parts"
                )
                raise InputError(
                    f"This prompt runs '{name}' on each image, which {origin}. "
                    "Give its file with --plugin, or in Python its class in parts."
                )
        for key, code in given.items():
            if change := self._change_in(key, code):
                origin = code.origin if code.plugin else self.code.get(key, code).origin
                raise InputError(
                    f"The code of '{found[key]}', from {origin}, is not what this prompt was trained with, and might "
                    f"change its labels. What has changed: {change}. Give the earlier version, or train the prompt "
                    "again. An export keeps a copy of each plugin."
                )
        return parts

    def _change_in(self, key: str, code: PartCode) -> str | None:
        if key not in self.parts:
            return "that part acted only in training, and would now act on each image"
        return code.change_since(self.code[key]) if key in self.code else None

    def reservations(self, precision: str, registry: Registry) -> Iterator[str]:
        """Say why its answers here may not be those that it was scored on."""
        if self.precision not in (None, precision):
            yield (
                f"This prompt was trained and scored in {self.precision}, and runs here in {precision}. Close calls "
                "may go the other way, so its results do not compare exactly with those scores."
            )
        for key, code in registry.code_of(self.parts_from(registry)).items():
            unchecked = f"so nothing shows whether the code of '{self.parts[key]}' has changed since training."
            if key not in self.code:
                yield f"An earlier release wrote this prompt, {unchecked}"
            elif not code.compares_with(self.code[key]):
                yield f"This prompt comes from another Python, {self.code[key].python}, {unchecked}"

    def scorer(self, classes: Sequence[str], towers: Towers, registry: Registry = BUILT_IN) -> Scorer:
        """Return the prompt on any class names."""
        parts, device = self.parts_from(registry), towers.text.compute.device
        towers = replace(towers, frames=self.frames)
        with torch.random.fork_rng(devices=[]):
            model = Model(parts.for_inference(), towers, self.trained_on)
        fitted = {saved for part in parts.for_inference() for saved in fitted_names(part).values()}
        weights = {name: tensor for name, tensor in self.tensors.items() if name not in (*_VECTORS, *fitted)}
        shapes = {(name, tensor.shape) for name, tensor in weights.items()}
        expected = {(name, tensor.shape) for name, tensor in model.state_dict().items()}
        if odd := {name for name, _ in shapes ^ expected} | (fitted - self.tensors.keys()):
            raise InputError(
                f"This prompt's tensors are not those that its parts have: {some(sorted(odd))}. "
                "Use the pretune and any plugin that it was trained with."
            )
        model.load_state_dict(weights)
        model.to(device).eval().requires_grad_(False)
        for part in parts.for_inference():
            part.fitted = {name: self.tensors[saved].to(device) for name, saved in fitted_names(part).items()}
        vectors = Vectors(**{name: tensor.to(device) for name, tensor in self.tensors.items() if name in _VECTORS})
        text = towers.text if self.clean_text else replace(towers.text, tokenizer=towers.text.tokenizer.as_typed())
        candidates = Candidates.of(classes, self.trained_on, parts, text, self.described)
        return Scorer(vectors, parts.for_inference(), candidates, towers)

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
                **asdict(self.pixels),
            },
            "grouping": asdict(self.grouping),
            "select_on": self.select_on,
            "parts": self.parts,
        }
        if self.precision:
            metadata["precision"] = self.precision
        if self.code:
            metadata["code"] = {key: asdict(code) for key, code in self.code.items()}
        if self.described:
            metadata[_DESCRIBED] = [*self.described]
            tensors[_DESCRIBED] = torch.from_numpy(np.stack([*self.described.values()]))
        if self.calibration:
            tensors |= self.calibration.tensors()
        metadata["checksum"] = _checksum(tensors, metadata)
        return safetensors.torch.save(tensors, {key: json.dumps(value) for key, value in metadata.items()})

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            prompt = cls._read(path)
        except InputError:
            raise
        except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise InputError(
                f"{path} is damaged, or is not a prompt file ({cause_of(error)}). "
                "Give a prompt.safetensors as pretune wrote it. If it is a search's winner, run that search's "
                "command again, which trains that run again."
            ) from error
        weights = [name for name in prompt.tensors if name not in _VECTORS]
        if unknown := [name for name in weights if name.partition(".")[0] not in prompt.parts]:
            raise InputError(
                f"{path} has tensors that belong to none of its parts: {some(unknown)}. Without them it would be "
                "another prompt. Use the pretune that wrote it."
            )
        return prompt

    @classmethod
    def _read(cls, path: Path) -> Self:
        with safetensors.safe_open(path, "pt") as file:
            stored = file.metadata() or {}
            # Copied, since they would map the file: Windows could not replace it, and elsewhere they change with it.
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys() if "format_version" in stored}
        if "format_version" not in stored:
            raise ValueError("it lacks pretune's metadata")
        version = json.loads(stored["format_version"])
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has format {version}, from a newer pretune. Upgrade to read it.")
        metadata = {key: json.loads(value) for key, value in stored.items()}
        if metadata.pop("checksum", None) != _checksum(tensors, metadata):
            raise ValueError("its checksum does not match")
        preparation = _UNSTATED_PREPARATION | metadata["preprocess"]
        params, described = metadata["params"], {}
        if _DESCRIBED in metadata:
            described = dict(zip(metadata[_DESCRIBED], tensors.pop(_DESCRIBED).numpy(), strict=True))
        calibration = Calibration.taken_from(tensors)
        return cls(
            tensors,
            params,
            BackboneIdentity(**metadata["backbone"]),
            metadata["classes"],
            metadata["labels"],
            preparation["resize"],
            preparation["frames"],
            metadata["select_on"],
            preparation["clean_text"],
            TypeAdapter(PixelRules).validate_python(preparation),
            # A file that lists none is from before plugins could act in inference.
            metadata.get("parts") or BUILT_IN.parts_of(params).for_inference().names(),
            described,
            calibration,
            Grouping(**metadata["grouping"]) if "grouping" in metadata else UNGROUPED,
            metadata.get("precision"),
            {key: PartCode(**code) for key, code in metadata.get("code", {}).items()},
        )


def _checksum(tensors: dict[str, Tensor], metadata: dict[str, Any]) -> str:
    """safetensors notices a file that is cut short, but not one whose bytes have changed."""
    context, others = tensors["context"], sorted(tensors.keys() - {"context"})
    described = json.dumps([metadata, context.shape, *([name, tensors[name].shape] for name in others)], sort_keys=True)
    contents = (tensors[name].numpy().tobytes() for name in ("context", *others))
    return hashlib.sha256(b"".join([described.encode(), *contents])).hexdigest()
