"""Whether a device trains every method as the CPU does."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pretune.backbone.compute import CPU, Compute
from pretune.backbone.loading import Backbone
from pretune.errors import cause_of
from pretune.parts.core.parameter import Params
from pretune.parts.core.registry import BUILT_IN
from pretune.parts.presets import PRESETS
from pretune.selftest.models import pictured_task
from pretune.training.sharing import SharedPasses, Work
from pretune.training.task import Task
from pretune.training.trainer import Trainer

# A short schedule, and no dropout, since each device has random numbers of its own.
_SHORT: Params = {"epochs": 4, "batch_size": 8, "steps_per_shot": 2, "prototype_steps": 2, "dropout": 0.0}
_SHORT |= {"lora_dropout": 0.0, "skip_classes": False}
# Not the first context, or ProGrad's first step would follow a direction that is only rounding.
_TEMPLATE = "a picture of {}."
_OTHERS: dict[str, Params] = {
    "a Transformer a token": {"method": "pre", "encoder": "transformer", "shared": False},
    "an LSTM a token": {"method": "pre", "shared": False},
    "cross-attention": {"method": "coop", "fusion": "cross_attention"},
    "a linear head and a blend": {"method": "coop", "head": "linear", "blend": True},
}
# Of the test logits' difference from the CPU's, as a share of their spread over the classes.
_TOLERANCES = {"float32": 0.02, "bfloat16": 0.3, "float16": 0.3}


@dataclass(frozen=True)
class Agreement:
    """How near one method came to the CPU's result, under one way of computing."""

    method: str
    way: str
    difference: float | None
    fault: str | None


def agreements(backbone: Backbone, best: Compute) -> Iterator[Agreement]:
    """Train each in full precision, in the device's own, and in a shared pass."""
    full = replace(best, dtype=torch.float32)
    ways = {"float32": (full, False), best.precision: (best, False), "shared passes": (full, True)}
    for name, given in ({name: {"method": name} for name in PRESETS} | _OTHERS).items():
        schedule = {
            key: value for key, value in _SHORT.items() if key != "steps_per_shot" or key in PRESETS[given["method"]]
        }
        params = BUILT_IN.fill(BUILT_IN.configure(schedule | given), backbone.text.tokenizer, _TEMPLATE)
        task = pictured_task(backbone, BUILT_IN.parts_of(params).needs(), shots=4)
        expected = _test_logits(params, task, backbone, CPU, shares=False)
        for way, (compute, shares) in ways.items():
            try:
                found = _test_logits(params, task, backbone, compute, shares=shares)
            except Exception as error:  # whatever it is, it belongs in the table
                yield Agreement(name, way, None, f"{type(error).__name__}: {cause_of(error)}")
                continue
            difference = ((found - expected).norm() / expected.norm()).item()
            is_near = difference <= _TOLERANCES[compute.precision]
            yield Agreement(name, way, difference, None if is_near else f"its logits differ by {difference:.0%}")


def _test_logits(params: Params, task: Task, backbone: Backbone, compute: Compute, *, shares: bool) -> Tensor:
    trainer = Trainer(params, task, backbone.text.to(compute), seed=1)

    def training() -> Work[None]:
        while not trainer.finished:
            yield from trainer.advancing(validate=False, shares=shares)

    SharedPasses(trainer.tower).finish(training())
    logits = trainer.evaluator.test_logits()  # before any free choice, which rounding could tip
    trainer.finish(trainer.advance())
    return logits - logits.mean(dim=1, keepdim=True)
