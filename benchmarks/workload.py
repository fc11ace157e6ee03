"""What the benchmarks share: B/16 models with random weights, real class names, and a trainer on them."""

from typing import Any

import open_clip
import torch
from torch import Tensor

from pretune.backbone.compute import Compute
from pretune.backbone.from_open_clip import wrap_open_clip
from pretune.backbone.images import Images
from pretune.backbone.names import BackboneIdentity
from pretune.data.classes import arrange
from pretune.data.provenance import Provenance
from pretune.prompts.methods import configure
from pretune.training.task import Split, Task
from pretune.training.trainer import Trainer

ARCHITECTURES = {"clip": "ViT-B-16-quickgelu", "siglip": "ViT-B-16-SigLIP"}
BATCH = 32


def class_names(count: int) -> list[str]:
    """Return names spread evenly over ImageNet's thousand."""
    return [open_clip.IMAGENET_CLASSNAMES[index * 1000 // count] for index in range(count)]


def random_model(family: str) -> Any:
    """Return the architecture with CLIP's vocabulary, since SigLIP's tokenizer is a download and changes no cost."""
    torch.manual_seed(0)
    text = open_clip.get_model_config(ARCHITECTURES[family])["text_cfg"] | {"vocab_size": 49408}
    return open_clip.create_model(ARCHITECTURES[family], text_cfg=text).eval().requires_grad_(False)


def trainer_for(
    method: str, model: Any, names: list[str], features: Tensor, labels: Tensor, compute: Compute
) -> Trainer:
    """Return a text-only method at its published settings on one batch of features, with every name a base class."""
    tower = wrap_open_clip(model, open_clip.SimpleTokenizer(context_length=model.context_length)).text
    batch, identity = Split([Images(features.cpu().numpy())], labels.cpu().numpy()), BackboneIdentity("random", "")
    task = Task(arrange(names, {}, "all"), batch, batch, batch, identity, "backbone", 1, Provenance())
    return Trainer(configure({"method": method, "context_length": 4}), task, tower.to(compute), seed=1)
