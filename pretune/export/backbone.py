"""A backbone as a checkpoint of its own: a copy that needs no network, or one with the tuned weights in it."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from pretune.backbone.encoders import load_encoder, save_encoder
from pretune.backbone.loading import Backbone, load_backbone, save_backbone
from pretune.backbone.names import BUNDLED_ENCODER, LOCAL
from pretune.data.classes import words
from pretune.errors import InputError, cause_of
from pretune.model.prompt import Prompt
from pretune.model.scorer import Model
from pretune.parts.core.arguments import Towers
from pretune.parts.core.part import Parts
from pretune.parts.core.registry import BUILT_IN

_ODD_TEXT = "A Photo of  2 café-dogs (small), isn't it? 猫"

MERGED_FOLDER = "merged"


def write_backbone(name: str, folder: Path, changed: Mapping[str, Mapping[str, Tensor]] = {}) -> None:
    try:
        save_backbone(name, folder, changed)
    except SafetensorError as error:
        raise OSError(f"The backbone's weights could not be written: {cause_of(error)}.") from error
    _let_all_read(folder)


def bundle_backbone(original: Backbone, classes: list[str], folder: Path) -> None:
    name = original.identity.name
    write_backbone(name, folder)
    copy = load_backbone(f"{LOCAL}{folder}")
    if not original.text.tokenizer.cleans:
        copy = copy.with_text_as_typed()
    ours, theirs = _traits(copy, classes), _traits(original, classes)
    if changed := [trait for trait in ours if ours[trait] != theirs[trait]]:
        raise InputError(
            f"The backbone '{name}' cannot be bundled: a copy differs in its {' and '.join(changed)}. "
            "Export without --bundle."
        )


def bundle_encoders(prompt: Prompt, folder: Path) -> None:
    for place, identity in enumerate(prompt.encoders.values()):
        save_encoder(identity, copy := folder / BUNDLED_ENCODER.format(place))
        _let_all_read(copy)
        if load_encoder(f"{LOCAL}{copy}").identity.fingerprint != identity.fingerprint:
            raise InputError(
                f"The weights of {identity.name} are not those that the winner was fitted with. Restore them."
            )


def _let_all_read(folder: Path) -> None:
    """safetensors lets only the owner read its files, and a server often runs as someone else."""
    for file in folder.glob("*.safetensors"):
        file.chmod(folder.stat().st_mode & 0o666)


def _traits(backbone: Backbone, classes: list[str]) -> dict[str, object]:
    tokenizer = backbone.text.tokenizer
    encoded = [tokenizer.encode(text) for text in (_ODD_TEXT, *map(words, classes))]
    return {
        "weights": backbone.identity.fingerprint,
        "preprocessing": backbone.image.preprocess,
        "tokenizer": (tokenizer.start, tokenizer.end, tokenizer.pad, tokenizer.positions, encoded),
    }


def can_merge(prompt: Prompt) -> bool:
    """An ensemble's members have no one set of weights."""
    return not prompt.members[1:] and any(part.merges for part in _tuning(prompt))


def write_merged(prompt: Prompt, backbone: Backbone, folder: Path) -> None:
    parts = _tuning(prompt)
    with torch.random.fork_rng(devices=[]):
        model = Model(parts, Towers(backbone.text, backbone.image), prompt.trained_on)
    model.load_state_dict({name: prompt.tensors[name] for name in model.state_dict()})
    model.eval().requires_grad_(False)
    weights: dict[str, dict[str, Tensor]] = {}
    for side in ("image", "text"):
        if changes := parts.changes(side):
            weights[side] = dict(changes.weights)
    write_backbone(backbone.identity.name, folder, weights)


def _tuning(prompt: Prompt) -> Parts:
    return Parts(part for part in BUILT_IN.parts_of(prompt.params) if part.replacements().changes)
