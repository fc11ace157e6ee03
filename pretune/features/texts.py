"""The frozen model's own text features."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pretune.backbone.text_tower import TextTower
from pretune.features.sentences import template_sentences


def template_features(templates: Sequence[str], classes: Sequence[str], tower: TextTower) -> Tensor:
    """Return unit features [classes, width]. As in PromptSRC, templates are averaged before they are normalised."""
    each = [tower.encode(tower.prepare(template_sentences(text, classes, tower.tokenizer))) for text in templates]
    return functional.normalize(torch.stack(each).mean(dim=0), dim=-1)
