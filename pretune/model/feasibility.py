"""Whether a backbone can run some configurations, found out before any image is encoded."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch.nn import functional

from pretune.backbone.loading import Backbone
from pretune.data.selection import Selection
from pretune.errors import InputError, bullets, cause_of
from pretune.features.images import Images
from pretune.features.sentences import template_sentences
from pretune.parts.core.arguments import LabelledBatch, Output, Towers
from pretune.parts.core.parameter import Params
from pretune.parts.core.part import Part, Parts
from pretune.parts.core.registry import Registry

_IMAGES, _TOKENS = 2, 3


def check_configurations(
    configurations: Iterable[Params], registry: Registry, backbone: Backbone, selection: Selection
) -> None:
    """This tokenises every sentence that these can ask for, so workers need no tokenizer."""
    tokenizer, classes = backbone.text.tokenizer, selection.classes
    filled = (registry.fill(params, tokenizer, selection.dataset.template) for params in configurations)
    parts = _distinct(part for params in filled for part in registry.parts_of(params))
    check_parts(parts, backbone, registry.added, classes.base)
    for part in parts.having(Part.sentences):
        part.sentences(classes.names, tokenizer)
    for template in dict.fromkeys(template for part in parts for template in part.needs().templates):
        template_sentences(template, classes.base, tokenizer)


def check_parts(
    parts: Parts, backbone: Backbone, added: Sequence[type[Part]] = (), classes: Sequence[str] = ()
) -> None:
    """Those that the user `added` are also tried out, on these classes."""
    towers = Towers(backbone.text, backbone.image)
    problems = []
    for part in parts:
        problems += _tried(part, towers, list(classes)) if type(part) in added else _problems(part, towers)
    if problems:
        raise InputError(f"This cannot run on '{backbone.identity.name}':{bullets([*dict.fromkeys(problems)])}")


def _distinct(parts: Iterable[Part]) -> Parts:
    found = {(type(part), *map(part.params.get, ["method", *part.parameters])): part for part in parts}
    return Parts(found.values())


def _problems(part: Part, towers: Towers) -> list[str]:
    needs, key = part.needs(), part.key()
    if towers.vision_width or not (needs.pixels or needs.patches):
        return part.check(towers)
    return [
        f"{key}: {part.params[key]} needs a plain Vision Transformer, and this image tower is a ResNet or another "
        f"kind. Use a ViT backbone, or do without {key}."
    ]


def _tried(part: Part, towers: Towers, classes: list[str]) -> list[str]:
    """Try a part of the user's, so that a slip in it stops the search before it starts."""
    try:
        with torch.random.fork_rng(devices=[]):
            return _problems(part, towers) or [*_misshapen(part, towers, classes)]
    except Exception as error:
        return [f"The {part.family or 'part'} '{part.name}' raised {type(error).__name__}: {cause_of(error)}."]


def _misshapen(part: Part, towers: Towers, classes: list[str]) -> Iterator[str]:
    """Run its hooks on random numbers."""
    image = functional.normalize(torch.randn(_IMAGES, towers.feature_width))
    text = functional.normalize(torch.randn(len(classes), towers.feature_width))
    patches = [np.ones((_TOKENS, towers.vision_width), np.float16)] * _IMAGES if part.needs().patches else None
    labels, places = torch.zeros(_IMAGES, dtype=torch.long), torch.arange(len(classes))
    batch = LabelledBatch(Images(image.numpy(), patches=patches), "cpu", labels, torch.ones_like(places))
    output = Output(image, text, image @ text.T, 1.0, places)
    context = torch.randn(part.params["context_length"], towers.text_width)

    part.weights = part.build(towers, classes)
    if not isinstance(part.weights, torch.nn.Module | torch.nn.Parameter | None):
        yield f"The build of '{part.name}' must return a torch.nn.Module, a torch.nn.Parameter or None."
    if part.needs().templates:
        part.frozen_text = text
    fused = part.fuse(context, batch)
    shapes = {
        "fuse": (fused, context.shape if fused is context else (_IMAGES, *context.shape)),
        "logits": (part.logits(output), output.logits.shape),
        "loss": (torch.as_tensor(part.loss(output, batch)), ()),
    }
    for hook, (result, wanted) in shapes.items():
        if result.shape != wanted:
            yield f"The {hook} of '{part.name}' has shape {[*result.shape]}, and must have {[*wanted]}."
