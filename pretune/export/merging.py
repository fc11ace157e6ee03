"""A tuned backbone as a checkpoint in its library's own format, which needs no pretune."""

from pathlib import Path

import torch
from torch import Tensor

from pretune.backbone.loading import Backbone
from pretune.export.bundle import write_backbone
from pretune.model.model import Model
from pretune.model.saved import Prompt
from pretune.parts.core.arguments import Towers
from pretune.parts.core.part import Parts
from pretune.parts.core.registry import BUILT_IN

MERGED_FOLDER = "merged"


def can_merge(prompt: Prompt) -> bool:
    return any(part.merges for part in _tuning(prompt))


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
