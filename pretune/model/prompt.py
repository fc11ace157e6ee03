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

- `format_version` is 3.
- `backbone` has the model's `name`, its `fingerprint`, which is a hash of the weights, and any `revision` of the hub.
- `params` has the run's parameters, with the chosen values in place of `auto`. Among them, `init`, `class_position` and
  `template` say how to build [the sentence](#the-context).
- `classes` has the `base` names and the `new` names.
- `labels` has what the data called those classes, in the same order.
- `preprocess` has the settings `resize`, `frames`, `deep_colour`, `fourth_band` and `quick_jpeg`. Its `clean_text` says
  whether text is cleaned as the backbone's makers do. Its `pixel_range` is two numbers, `null` or `each`.
- `grouping` has the settings that split its data: `near_copies`, `stratify`, `literal`, and the
  `level` and `column` of groups.
- `select_on` says what the prompt was chosen on, or is `none`.
- `precision` and `image_precision` are those of the frozen towers when it was trained and scored, if they are known.
- `encoders` has the same as `backbone` for each further frozen encoder that its parts read, by key.
- `parts` names the parts that run in prediction, as in `{"fusion": "add"}`.
- `code` identifies each of those parts that is the user's own. It has the name and the `digest` of its `plugin`, the
  digests of the user's `modules` that this imports, and those of the class as `compiled` by that version of `python`.
- `members` has the `params`, `parts` and `code` of any further prompts that are averaged with this one. The tensors of
  the first of them begin with `members.0.`.
- `checksum` is a SHA-256 over the other values and the tensors.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import Tensor

from pretune import migrate
from pretune.backbone.names import DEVICES_OWN, INT8, BackboneIdentity, Precisions
from pretune.data.dataset import Grouping
from pretune.data.pixel_range import USUAL_RULES, PixelRules
from pretune.errors import InputError, cause_of, some
from pretune.features.texts import Described
from pretune.migrate import FORMAT_VERSION
from pretune.model.scorer import Candidates, Model, Scorer, fitted_names
from pretune.parts.core.arguments import Towers, Vectors
from pretune.parts.core.identities import PartCode
from pretune.parts.core.parameter import Params
from pretune.parts.core.part import Parts
from pretune.parts.core.registry import BUILT_IN, Registry

_PREFIX = "calibration."

_VECTORS = [each.name for each in fields(Vectors)]
_DESCRIBED = "described"


@dataclass(frozen=True)
class Calibration:
    """A prompt file holds each field as a tensor."""

    temperature: Tensor
    """What the final logits are divided by."""
    examples: Tensor
    """The unit features of some of the images that it was fitted on, in half precision: [examples, width]."""
    labels: Tensor
    handicaps: Tensor
    """What is taken off the similarity to each example. One among close neighbours must be matched more closely."""
    usual_nearness: Tensor
    """Each example's `nearness` to the others."""
    marks: Tensor
    """The `Picture.marks` of all the images that it was fitted on."""

    @classmethod
    def taken_from(cls, tensors: dict[str, Tensor]) -> Self | None:
        """Remove its tensors from those of a prompt file, if it has any."""
        names = [_PREFIX + each.name for each in fields(cls)]
        return cls(*map(tensors.pop, names)) if names[0] in tensors else None

    def tensors(self) -> dict[str, Tensor]:
        return {_PREFIX + each.name: getattr(self, each.name).contiguous() for each in fields(self)}

    def nearness(self, features: Tensor, classes: Tensor | None = None) -> Tensor:
        """Return how near each image is to its nearest example, of these classes or of any."""
        handicaps = self.handicaps
        if classes is not None:
            handicaps = handicaps.where(torch.isin(self.labels, classes.cpu()), math.inf)
        return (features.cpu() @ self.examples.float().T - handicaps).amax(dim=1)

    def threshold(self, false_alarms: float) -> float:
        """Return the nearness below which that share of new images of the classes is expected to lie."""
        if not false_alarms:
            return -math.inf
        return float(np.quantile(self.usual_nearness.numpy(), false_alarms, method="weibull"))

    def has_seen(self, marks: Sequence[tuple[int, int]]) -> Tensor:
        return torch.isin(torch.tensor(marks), self.marks).any(dim=1)


@dataclass(frozen=True)
class Member:
    """What one training learned."""

    tensors: dict[str, Tensor]
    """Those of `Model.tensors`."""
    params: Params
    parts: dict[str, str] = field(default_factory=dict)
    """The names of the parts that inference must run, by their keys."""
    code: dict[str, PartCode] = field(default_factory=dict)
    """That of the user's own among those parts."""

    @classmethod
    def of(cls, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> Self:
        code = {key: PartCode(**each) for key, each in metadata.get("code", {}).items()}
        return cls(tensors, metadata["params"], metadata["parts"], code)

    def metadata(self) -> dict[str, Any]:
        code = {"code": {key: asdict(each) for key, each in self.code.items()}} if self.code else {}
        return {"params": self.params, "parts": self.parts, **code}


@dataclass(frozen=True)
class Prompt:
    """What was learned, and all that it takes to use it on other images and classes."""

    members: list[Member]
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
    described: Described = field(default_factory=dict)
    calibration: Calibration | None = None
    """Only a cross-validated classifier has one."""
    grouping: Grouping = field(default_factory=Grouping)
    """How its data was split, so that `evaluate` can find the same test images."""
    precisions: Precisions = DEVICES_OWN
    """Those in which it was trained and scored, if they are known."""
    encoders: dict[str, BackboneIdentity] = field(default_factory=dict)
    """By key, the further ones that its parts read."""

    @classmethod
    def joined(cls, prompts: Sequence[Self]) -> Self:
        """Return the ensemble of some prompts that were learned on the same classes and backbone."""
        described = {name: each for prompt in prompts for name, each in prompt.described.items()}
        encoders = {key: each for prompt in prompts for key, each in prompt.encoders.items()}
        members = [member for prompt in prompts for member in prompt.members]
        return replace(prompts[0], members=members, described=described, encoders=encoders)

    @property
    def singles(self) -> list[Self]:
        """Each member, as a prompt of its own."""
        return [replace(self, members=[member]) for member in self.members]

    @property
    def member(self) -> Member:
        """Like all that follows from it, this is only for one of the `singles`."""
        [member] = self.members
        return member

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.member.tensors

    @property
    def params(self) -> Params:
        return self.member.params

    @property
    def parts(self) -> dict[str, str]:
        return self.member.parts

    def with_member(self, **changes: Any) -> Self:
        return replace(self, members=[replace(self.member, **changes)])

    @property
    def with_vectors(self) -> Member:
        """The first member that has a context, or else the first."""
        return next((member for member in self.members if len(member.tensors["context"])), self.members[0])

    @property
    def names(self) -> list[str]:
        return [*self.classes["base"], *self.classes["new"]]

    @property
    def trained_on(self) -> list[str]:
        return [] if self.members[0].params["method"] == "zeroshot" else self.classes["base"]

    def parts_from(self, registry: Registry) -> Parts:
        """Return its parts, or refuse unless those that inference must run are there, with the code that they had."""
        parts = registry.parts_of(self.params)
        found, given = parts.for_inference().names(), registry.code_of(parts)
        for key, name in self.parts.items():
            if found.get(key) != name or (key in self.member.code and key not in given):
                origin = (
                    f"came from {self.member.code[key].origin}"
                    if key in self.member.code
                    else "is not among pretune's own parts"
                )
                raise InputError(
                    f"This prompt runs '{name}' on each image, which {origin}. "
                    "Give its file with --plugin, or in Python its class in parts."
                )
        for key, code in given.items():
            if change := self._change_in(key, code):
                origin = code.origin if code.plugin else self.member.code.get(key, code).origin
                raise InputError(
                    f"The code of '{found[key]}', from {origin}, is not what this prompt was trained with, and might "
                    f"change its labels. What has changed: {change}. Give the earlier version, or train the prompt "
                    "again. An export keeps a copy of each plugin."
                )
        return parts

    def all_parts_from(self, registry: Registry) -> list[Parts]:
        """Do the same for each member."""
        return [single.parts_from(registry) for single in self.singles]

    def _change_in(self, key: str, code: PartCode) -> str | None:
        if key not in self.parts:
            return "that part acted only in training, and would now act on each image"
        return code.change_since(self.member.code[key]) if key in self.member.code else None

    def reservations(self, precisions: Precisions, registry: Registry) -> Iterator[str]:
        """Say why its answers here may not be those that it was scored on."""
        pairs = zip(self.precisions, precisions, strict=True)
        # Features in int8 and in floating point serve each other's models equally well.
        differing = [(then, now) for then, now in pairs if then not in (None, now) and INT8 not in (then, now)]
        for then, now in differing[:1]:
            yield (
                f"This prompt was trained and scored in {then}, and runs here in {now}. Close calls "
                "may go the other way, so its results do not compare exactly with those scores."
            )
        yield from dict.fromkeys(remark for single in self.singles for remark in single._unchecked_code(registry))

    def _unchecked_code(self, registry: Registry) -> Iterator[str]:
        for key, code in registry.code_of(self.parts_from(registry)).items():
            unchecked = f"so nothing shows whether the code of '{self.parts[key]}' has changed since training."
            if key not in self.member.code:
                yield f"This prompt does not record its code, {unchecked}"
            elif not code.compares_with(self.member.code[key]):
                yield f"This prompt comes from another Python, {self.member.code[key].python}, {unchecked}"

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
        first, *others = self.members
        prefixed = (
            {f"members.{at}.{name}": each for name, each in member.tensors.items()} for at, member in enumerate(others)
        )
        tensors = {name: each.contiguous() for own in (first.tensors, *prefixed) for name, each in own.items()}
        metadata = {
            "format_version": FORMAT_VERSION,
            "backbone": asdict(self.backbone),
            **first.metadata(),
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
        }
        optional = {
            "precision": self.precisions.text,
            "image_precision": self.precisions.image,
            "encoders": {key: asdict(each) for key, each in self.encoders.items()},
            "members": [member.metadata() for member in others],
        }
        metadata |= {key: value for key, value in optional.items() if value}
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
        weights = ((member, name) for member in prompt.members for name in member.tensors if name not in _VECTORS)
        if unknown := [name for member, name in weights if name.partition(".")[0] not in member.parts]:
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
        return cls._of(tensors, migrate.prompt(metadata))

    @classmethod
    def _of(cls, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> Self:
        preparation, described = metadata["preprocess"], {}
        if _DESCRIBED in metadata:
            described = dict(zip(metadata[_DESCRIBED], tensors.pop(_DESCRIBED).numpy(), strict=True))
        calibration = Calibration.taken_from(tensors)
        others = [
            Member.of(_taken(tensors, f"members.{at}."), each) for at, each in enumerate(metadata.get("members", []))
        ]
        return cls(
            [Member.of(tensors, metadata), *others],
            BackboneIdentity(**metadata["backbone"]),
            metadata["classes"],
            metadata["labels"],
            preparation["resize"],
            preparation["frames"],
            metadata["select_on"],
            preparation["clean_text"],
            TypeAdapter(PixelRules).validate_python(preparation),
            described,
            calibration,
            Grouping(**metadata["grouping"]),
            Precisions(metadata.get("precision"), metadata.get("image_precision")),
            {key: BackboneIdentity(**each) for key, each in metadata.get("encoders", {}).items()},
        )


def _taken(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensors.pop(name) for name in [*tensors] if name.startswith(prefix)}


def _checksum(tensors: dict[str, Tensor], metadata: dict[str, Any]) -> str:
    """safetensors notices a file that is cut short, but not one whose bytes have changed."""
    context, others = tensors["context"], sorted(tensors.keys() - {"context"})
    described = json.dumps([metadata, context.shape, *([name, tensors[name].shape] for name in others)], sort_keys=True)
    contents = (tensors[name].numpy().tobytes() for name in ("context", *others))
    return hashlib.sha256(b"".join([described.encode(), *contents])).hexdigest()
