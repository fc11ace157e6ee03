"""Whether a backbone can run some configurations, and a user's part on random numbers, before any image is encoded."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from pretune.backbone.loading import Backbone
from pretune.data.selection import Selection
from pretune.errors import InputError, bullets, cause_of
from pretune.features.images import Images
from pretune.features.sentences import template_sentences
from pretune.model.scorer import Model, final_logits
from pretune.parts.core.arguments import Batch, LabelledBatch, Output, Scored, Shots, Towers
from pretune.parts.core.parameter import TRAINED, Params
from pretune.parts.core.part import Part, Parts, SentencePart, variant_of
from pretune.parts.core.registry import Registry

_IMAGES, _PATCHES, _VIEWS = 2, 3, 2


@dataclass(frozen=True)
class PartCheck:
    """Gives each hook no more than it would have in a trial, or in a prompt that was loaded."""

    towers: Towers
    classes: list[str]
    with_fusion: bool
    """Whether the part may meet a fusion, which gives each image its own text features."""

    def faults(self, part: Part) -> Iterator[str]:
        weights = part.build(self.towers, self.classes)
        if not isinstance(weights, nn.Module | nn.Parameter | None):
            yield f"The build of '{part.name}' must return a torch.nn.Module, a torch.nn.Parameter or None."
            return
        if weights is not None and not TRAINED.holds(part.params):
            yield f"'{part.name}' is trained, and method: {part.params['method']} has no epochs. Use another method."
        yield from self._faults_on(part, self._output())
        if self.with_fusion:
            yield from self._faults_on(part, self._output(_IMAGES))

    def _faults_on(self, declared: Part, output: Output) -> Iterator[str]:
        part, loaded = (type(declared)(declared.params) for _ in range(2))
        model, loaded_model = (Model(Parts([each]), self.towers, self.classes).eval() for each in (part, loaded))
        loaded_model.load_state_dict(model.state_dict())
        context = torch.randn(part.params.get("context_length", 0), self.towers.text_width)
        images = self._images(part)

        batch = Batch(images, "cpu")
        fused, logits = part.fuse(context, batch), part.logits(output)
        if fused is not context:
            yield from _misshapen(part, "fuse", fused, [_IMAGES, *context.shape])
        yield from _misshapen(part, "logits", logits, [*output.logits.shape])
        adapted = part.adapt_image(output.image.clone())
        yield from _misshapen(part, "adapt_image", adapted, [*output.image.shape])
        again = loaded.fuse(context, batch), loaded.logits(output), loaded.adapt_image(output.image.clone())
        if not all(map(torch.allclose, (fused, logits, adapted), again)):
            yield (
                f"'{part.name}' would give other results once saved and loaded. Make all that it keeps a parameter "
                "or a buffer of the module that its build returns."
            )

        if part.needs().templates:
            part.frozen_text = self._units(len(self.classes))
        labels, sizes = torch.zeros(_IMAGES, dtype=torch.long), torch.ones(len(self.classes), dtype=torch.long)
        loss = part.loss(output, LabelledBatch(images, "cpu", labels, sizes))
        yield from _misshapen(part, "loss", torch.as_tensor(loss), [])
        yield from self._faults_after_training(part, loaded, output)

    def _faults_after_training(self, part: Part, loaded: Part, output: Output) -> Iterator[str]:
        count, template = len(self.classes), part.needs().template
        frozen_text = {template: self._units(count)} if template else {}
        features = self._units(min(_VIEWS, part.needs().views), count)
        shots = Shots(features, torch.arange(count), torch.ones(count, dtype=torch.long), 1.0, frozen_text)
        shots = replace(shots, text=self._units(count) if part.follows_text else None)
        shots = replace(shots, further=self._further(part, *features.shape[:2]))
        part.fitted = loaded.fitted = part.fit(shots)
        if set(part.fitted) != set(part.fits):
            yield f"The fit of '{part.name}' returns {sorted(part.fitted)}. List exactly those names in its fits."
        trained = torch.tensor([*range(count - 1), -1])
        frozen_image = self._units(_IMAGES) if part.needs().features else None
        scored = Scored(
            output.logits, output.image, 1.0, trained, frozen_text, frozen_image, further=self._further(part, _IMAGES)
        )
        scores = final_logits(Parts([part]), scored)
        yield from _misshapen(part, "scores", scores, [*output.logits.shape])
        if not scores.isfinite().all():
            yield f"The scores of '{part.name}' are not finite. Its fit gets only the views that its needs ask for."
        elif not torch.allclose(scores, final_logits(Parts([loaded]), scored)):
            yield f"'{part.name}' would give other scores once saved and loaded. Return all that it keeps from its fit."

    def _output(self, *copies: int) -> Output:
        count = len(self.classes)
        logits = torch.randn(_IMAGES, count)
        return Output(self._units(_IMAGES), self._units(*copies, count), logits, 1.0, torch.arange(count))

    def _images(self, part: Part) -> Images:
        features = self._units(_IMAGES).numpy()
        patches = torch.randn(_IMAGES, _PATCHES, self.towers.vision_width).half().numpy()
        needs = part.needs()
        return Images(features if needs.features else None, patches=[*patches] if needs.patches else None)

    def _further(self, part: Part, *shape: int) -> dict[str, Tensor]:
        widths = self.towers.further_widths if part.needs().further else {}
        return {key: functional.normalize(torch.randn(*shape, width), dim=-1) for key, width in widths.items()}

    def _units(self, *shape: int) -> Tensor:
        return functional.normalize(torch.randn(*shape, self.towers.feature_width), dim=-1)


def _misshapen(part: Part, hook: str, result: Tensor, wanted: list[int]) -> Iterator[str]:
    if [*result.shape] != wanted:
        yield f"The {hook} of '{part.name}' has shape {[*result.shape]}, and must have {wanted}."


def check_configurations(
    configurations: Iterable[Params],
    registry: Registry,
    backbone: Backbone,
    selection: Selection,
    further_widths: Mapping[str, int] = {},
) -> None:
    """This tokenises every sentence that these can ask for, so workers need no tokenizer."""
    tokenizer, classes, dataset = backbone.text.tokenizer, selection.classes, selection.dataset
    filled = (registry.fill(params, tokenizer, dataset.template, dataset.benchmark) for params in configurations)
    parts = _distinct(part for params in filled for part in registry.parts_of(params))
    check_parts(parts, backbone, registry.added, classes.base, further_widths)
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
    parts: Parts,
    backbone: Backbone,
    added: Sequence[type[Part]] = (),
    classes: Sequence[str] = (),
    further_widths: Mapping[str, int] = {},
) -> None:
    """Those that the user `added` are also tried out, on these classes."""
    towers = Towers(backbone.text, backbone.image, further_widths=further_widths)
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
            return _problems(part, part_check.towers) or [*part_check.faults(part)]
    except Exception as error:
        return [
            f"The {part.family or 'part'} '{part.name}' raised {type(error).__name__}: {cause_of(error)}. "
            "docs/reference/writing-parts.md says what each hook gets and must return."
        ]
