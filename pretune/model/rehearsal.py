"""A user's part on random numbers, so that a slip in it stops the search before it starts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from pretune.backbone.loading import ImageEncoder
from pretune.features.images import Images
from pretune.model.model import Model
from pretune.model.scorer import final_logits
from pretune.parts.core.arguments import Batch, LabelledBatch, Output, Scored, Shots, Towers
from pretune.parts.core.parameter import TRAINED
from pretune.parts.core.part import Part, Parts

_IMAGES, _PATCHES, _VIEWS = 2, 3, 2


@dataclass(frozen=True)
class PartCheck:
    """Gives each hook no more than it would have in a trial, or in a prompt that was loaded."""

    towers: Towers
    classes: list[str]
    with_fusion: bool
    """Whether the part may meet a fusion, which gives each image its own text features."""
    further: Mapping[str, ImageEncoder] = field(default_factory=dict)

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
        if not (torch.allclose(fused, loaded.fuse(context, batch)) and torch.allclose(logits, loaded.logits(output))):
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
        shots = replace(shots, further=self._further(part, 1, count))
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
        return {key: torch.randn(*shape, self.further[key].width) for key in part.needs().encoders}

    def _units(self, *shape: int) -> Tensor:
        return functional.normalize(torch.randn(*shape, self.towers.feature_width), dim=-1)


def _misshapen(part: Part, hook: str, result: Tensor, wanted: list[int]) -> Iterator[str]:
    if [*result.shape] != wanted:
        yield f"The {hook} of '{part.name}' has shape {[*result.shape]}, and must have {wanted}."
