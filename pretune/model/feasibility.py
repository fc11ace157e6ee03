"""Whether a backbone can run some configurations, found out before any image is encoded."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from pretune.backbone.loading import Backbone, load_encoder
from pretune.data.selection import Selection
from pretune.errors import InputError, bullets, cause_of
from pretune.features.sentences import template_sentences
from pretune.model.rehearsal import PartCheck
from pretune.parts.core.arguments import Towers
from pretune.parts.core.parameter import Params
from pretune.parts.core.part import Part, Parts, SentencePart, variant_of
from pretune.parts.core.registry import Registry


def check_configurations(
    configurations: Iterable[Params], registry: Registry, backbone: Backbone, selection: Selection
) -> None:
    """This tokenises every sentence that these can ask for, so workers need no tokenizer."""
    tokenizer, classes = backbone.text.tokenizer, selection.classes
    filled = (registry.fill(params, tokenizer, selection.dataset.template) for params in configurations)
    parts = _distinct(part for params in filled for part in registry.parts_of(params))
    check_parts(parts, backbone, registry.added, classes.base)
    for part in parts:
        if isinstance(part, SentencePart):
            part.sentences(classes.names, tokenizer)
    for template in dict.fromkeys(template for part in parts for template in part.needs().templates):
        template_sentences(template, classes.base, tokenizer)
    for template in dict.fromkeys(filter(None, (part.needs().template for part in parts))):
        template_sentences(template, classes.names, tokenizer)


def check_shots(configurations: Iterable[Params], registry: Registry, selection: Selection, views: int) -> None:
    most = views * max(Counter(picture.example.label for picture in selection.shots).values(), default=0)
    for params in configurations:
        for part in registry.parts_of(params):
            if most < part.fewest_rows:
                raise InputError(
                    f"{part.key()}: {part.name} needs some class with {part.fewest_rows} shots or views at least. "
                    "Raise shots, or raise views and set an augment."
                )


def check_parts(
    parts: Parts, backbone: Backbone, added: Sequence[type[Part]] = (), classes: Sequence[str] = ()
) -> None:
    """Those that the user `added` are also tried out, on these classes."""
    towers = Towers(backbone.text, backbone.image)
    part_check = PartCheck(towers, list(classes), with_fusion=bool(parts.having(Part.fuse)))
    problems = []
    for part in parts:
        problems += _tried(part, part_check) if type(part) in added else _problems(part, towers)
    if problems:
        raise InputError(f"This cannot run on '{backbone.identity.name}':{bullets([*dict.fromkeys(problems)])}")


def _distinct(parts: Iterable[Part]) -> Parts:
    found = {variant_of(type(part), part.params): part for part in parts}
    return Parts(found.values())


def _problems(part: Part, towers: Towers) -> list[str]:
    needs, key = part.needs(), part.key()
    if towers.vision_width or not needs.has_large_forms:
        return part.check(towers)
    return [
        f"{key}: {part.params[key]} needs a plain Vision Transformer, and this image tower is a ResNet or another "
        f"kind. Use a ViT backbone, or do without {key}."
    ]


def _tried(part: Part, part_check: PartCheck) -> list[str]:
    try:
        with torch.random.fork_rng(devices=[]):
            further = {key: load_encoder(key) for key in part.needs().encoders}
            return _problems(part, part_check.towers) or [*replace(part_check, further=further).faults(part)]
    except Exception as error:
        return [
            f"The {part.family or 'part'} '{part.name}' raised {type(error).__name__}: {cause_of(error)}. "
            "docs/plugins.md says what each hook gets and must return."
        ]
