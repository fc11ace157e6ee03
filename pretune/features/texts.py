"""The frozen model's own text features."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pretune.backbone.text_tower import TextTower
from pretune.features.sentences import description_sentences, template_sentences

Described = Mapping[str, NDArray[np.float32]]
"""The unit feature of each class's descriptions, by the `plain` form of its name."""


def raw_features(template: str, classes: Sequence[str], tower: TextTower) -> Tensor:
    return tower.encode(tower.prepare(template_sentences(template, classes, tower.tokenizer)))


def template_features(templates: Sequence[str], classes: Sequence[str], tower: TextTower) -> Tensor:
    """Return unit features [classes, width]. As in PromptSRC, templates are averaged before they are normalised."""
    each = [raw_features(template, classes, tower) for template in templates]
    return functional.normalize(torch.stack(each).mean(dim=0), dim=-1)


def description_features(descriptions: Mapping[str, Sequence[str]], tower: TextTower) -> Described:
    """As in CuPL, a class's sentences are normalised before they are averaged."""
    if not descriptions:
        return {}
    sentences = description_sentences(descriptions, tower.tokenizer)
    features = functional.normalize(tower.encode(tower.prepare(sentences)), dim=-1)
    by_class = features.split([len(each) for each in descriptions.values()])
    means = functional.normalize(torch.stack([each.mean(dim=0) for each in by_class]), dim=-1)
    return dict(zip(descriptions, means.cpu().numpy(), strict=True))
