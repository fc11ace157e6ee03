"""The frozen model's own text features, which the regularisers hold a prompt to."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pretune.backbone.text_tower import TextTower
from pretune.prompts.sentences import template_sentences

_ENSEMBLE_SIZE = 60


def ensemble_templates() -> list[str]:
    """PromptSRC's templates are the first 60 of the 80 that OpenAI wrote for ImageNet."""
    from open_clip import OPENAI_IMAGENET_TEMPLATES

    return [template("{}") for template in OPENAI_IMAGENET_TEMPLATES[:_ENSEMBLE_SIZE]]


def template_features(templates: Sequence[str], classes: Sequence[str], tower: TextTower) -> Tensor:
    """Return unit features [classes, width]. As in PromptSRC, templates are averaged before they are normalised."""
    each = [tower.encode(tower.prepare(template_sentences(text, classes, tower.tokenizer))) for text in templates]
    return functional.normalize(torch.stack(each).mean(dim=0), dim=-1)
