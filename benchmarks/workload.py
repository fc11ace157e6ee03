"""What the benchmarks share: B/16 models with random weights, real class names, a trainer on them, and a clock."""

import json
import logging
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
from safetensors.torch import save_file

from pretune.backbone.compute import CPU, Compute
from pretune.backbone.from_open_clip import wrap_open_clip
from pretune.backbone.image_tower import Clip
from pretune.backbone.names import BackboneIdentity
from pretune.data.classes import arrange
from pretune.data.dataset import PLAIN_TEMPLATE
from pretune.features.images import Images, ImageTowers
from pretune.features.needs import Needs
from pretune.features.texts import template_features
from pretune.parts.core.registry import BUILT_IN
from pretune.results import Provenance
from pretune.training.task import Split, Task
from pretune.training.trainer import Trainer

ARCHITECTURES = {"clip": "ViT-B-16-quickgelu", "siglip": "ViT-B-16-SigLIP"}
FRAMES = 8

logging.disable(logging.WARNING)  # open_clip's, that the weights are random


def class_names(count: int) -> list[str]:
    """Return names spread evenly over ImageNet's thousand."""
    return [open_clip.IMAGENET_CLASSNAMES[index * 1000 // count] for index in range(count)]


def random_model(family: str) -> Any:
    """Return the architecture with CLIP's vocabulary, since SigLIP's tokenizer is a download and changes no cost."""
    torch.manual_seed(0)
    text = open_clip.get_model_config(ARCHITECTURES[family])["text_cfg"] | {"vocab_size": 49408}
    return open_clip.create_model(ARCHITECTURES[family], text_cfg=text).eval().requires_grad_(False)


def saved_model(folder: Path, config: dict[str, Any] | None = None) -> str:
    """Write a random CLIP, by default a ViT-B/16, and return its name as a backbone."""
    config = config or open_clip.get_model_config(ARCHITECTURES["clip"])
    folder.mkdir()
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    torch.manual_seed(0)
    save_file(open_clip.create_model(f"local-dir:{folder}").state_dict(), folder / "open_clip_model.safetensors")
    return f"local-dir:{folder}"


def random_clips(count: int) -> list[Clip]:
    """Return the same images at every call."""
    return [*np.random.default_rng(1).integers(0, 256, (count, 1, 3, 224, 224), np.uint8)]


def trainer_for(model: Any, classes: int, compute: Compute, shots: int = 0, **given: Any) -> Trainer:
    """Return a method at its published settings, on random images: so many a class, or else one batch."""
    stock = wrap_open_clip(model, open_clip.SimpleTokenizer(context_length=model.context_length))
    params = BUILT_IN.configure({"context_length": 2 if given["method"] == "maple" else 4} | given)
    params = BUILT_IN.fill(params, stock.text.tokenizer, PLAIN_TEMPLATE)
    needs = BUILT_IN.parts_of(params).needs()
    forms = Needs.of_all(needs)
    count, generator = classes * shots or params["batch_size"], np.random.default_rng(0)
    features = generator.standard_normal((count, stock.text.feature_width), np.float32)
    pixels = random_clips(count) if forms.pixels else None
    frames = generator.standard_normal((count, FRAMES, stock.text.feature_width), np.float32)
    units = features / np.linalg.norm(features, axis=1, keepdims=True)
    images = Images(units, pixels, frames=frames if forms.frames else None)
    if forms.hidden:
        images = Images.of_clips(random_clips(count), forms, ImageTowers(stock.image), CPU)
    split, identity = Split([images], np.arange(count) % classes), BackboneIdentity("random", "")
    arranged = arrange(class_names(classes), {}, "all")
    wanted = {each.templates for each in needs if each.templates}
    texts = {templates: template_features(templates, arranged.base, stock.text).numpy() for templates in wanted}
    task = Task(arranged, split, split, split, identity, "backbone", FRAMES, Provenance(), stock.image, texts)
    return Trainer(params, task, stock.text.to(compute), seed=1)


def step_of(trainer: Trainer) -> Callable[[], object]:
    """Return a call that takes a step on the trainer's one batch."""
    train, device = trainer.task.train, trainer.tower.compute.device
    [images], labels = train.views[0].batches(len(train.labels), device), torch.tensor(train.labels, device=device)
    return lambda: trainer.step(images, labels)


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
