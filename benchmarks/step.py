"""Time training steps on the CPU beside the plain loops of `baseline.py` and `tuned_baseline.py`.

With the argument `towers`, time only the methods that tune inside the towers.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from baseline import PlainLoop
from torch.nn import functional
from tuned_baseline import PlainTuning
from workload import class_names, median_seconds, random_clips, random_model, step_of, trainer_for

from pretune.backbone.compute import CPU, FrozenLinear, best_compute
from pretune.backbone.names import Precisions
from pretune.process import keep_freed_memory
from pretune.training.task import measure

CASES = (("clip", "pre", 5), ("clip", "pre", 50), ("clip", "cocoop", 50), ("clip", "maple", 50), ("siglip", "pre", 5))
TUNED = ("mmrl", "skip_tuning", "lora")
_SHARING = 4


def compare(model: Any, method: str, classes: int) -> str:
    trainer = trainer_for(model, classes, CPU, method=method)
    plain = PlainLoop(model, trainer_for(model, classes, CPU, method=method), class_names(classes), CPU)
    [images], tower = trainer.task.train.views, trainer.task.image_tower
    assert tower
    clips = (
        np.concatenate(random_clips(len(images))) if images.pixels else np.zeros((len(images), 3, 224, 224), np.uint8)
    )
    pixels = tower.preprocess.normalise(torch.tensor(clips))
    labels = torch.tensor(trainer.task.train.labels)
    cached = None if images.pixels else torch.tensor(images.features)

    # The first step warms both up, and shows that they do the same work.
    (step := step_of(trainer))()
    plain.step(pixels, labels, cached)
    ours, theirs = (each.get_parameter("context").grad for each in (trainer.model, plain.prompt))
    assert ours is not None
    assert theirs is not None
    error = ((ours - theirs).norm() / theirs.norm()).item()

    whole = median_seconds(lambda: plain.step(pixels, labels), 3)
    text_only = whole if cached is None else median_seconds(lambda: plain.step(pixels, labels, cached), 3)
    fast = median_seconds(step, 11)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        same_library = median_seconds(step, 5)
    halved = median_seconds(
        step_of(trainer_for(model, classes, best_compute(Precisions("bfloat16"), gpu=False), method=method)), 5
    )
    return (
        f"{method}, {classes} classes, batch {len(labels)} | {whole:.2f} s | {text_only:.2f} s | {fast:.3f} s "
        f"| {whole / fast:.1f} | {text_only / fast:.1f} | {whole / same_library:.1f} | {halved:.3f} s | {error:.0e} |"
    )


def compare_tuned(model: Any, method: str) -> str:
    def both(**given: Any) -> tuple[Callable[[], Any], Callable[[], Any]]:
        ours, theirs = (trainer_for(model, 50, CPU, method=method, batch_size=4, **given) for _ in range(2))
        assert ours.task.image_tower
        pixels = ours.task.image_tower.preprocess.normalise(torch.tensor(np.concatenate(random_clips(4))))
        plain, labels = PlainTuning(model, theirs, class_names(50)), torch.tensor(ours.task.train.labels)
        return lambda: plain.step(pixels, labels), step_of(ours)

    # Without dropout and at one rate, the loss after a step shows that they do the same work.
    slow, fast = ([step() for _ in range(2)][-1].item() for step in both(lora_dropout=0.0, tuning_image_rate=1.0))
    steps = both()
    times = [[median_seconds(step, 1) for step in steps] for _ in range(6)]  # in turns, since a machine's speed drifts
    plain, own = np.median(times[1:], axis=0)
    return f"| {method} | {plain:.2f} s | {own:.2f} s | {plain / own:.1f} | {abs(slow - fast):.0e} |"


def product_rate(model: Any) -> str:
    """Count only the products that the step needs, and hold them against the best library's on large matrices."""
    x, weight = torch.randn(2, 2048, 2048)
    layer, trainer = FrozenLinear(weight), trainer_for(model, 500, CPU, method="pre")
    (step := step_of(trainer))()
    scorer = trainer.evaluator.scorer(with_new=False)
    flops = 2 * measure(lambda: trainer.tower.encode(scorer.candidates.chunks, scorer.vectors.context)).flops
    timed = ((step, 1), (lambda: layer(x), 5), (lambda: x @ weight, 3))  # in turns, since a machine's speed drifts
    seconds, *products = np.median([[median_seconds(*each) for each in timed] for _ in range(11)], axis=0)
    own, stock = (2 * 2048**3 / each for each in products)
    return (
        f"pre, 500 classes: {seconds:.2f} s a step, {flops / seconds / 1e9:.0f} GFLOP/s, which is "
        f"{flops / seconds / max(own, stock):.0%} of the best product rate "
        f"(pretune's {own / 1e9:.0f} GFLOP/s, torch.mm's {stock / 1e9:.0f})"
    )


def shared_step(model: Any) -> float:
    """Return a trial's share of a step in which several pass through the tower together. A search does not do this."""
    trainers = [trainer_for(model, 5, CPU, method="pre") for _ in range(_SHARING)]
    tower, train, classes = trainers[0].tower, trainers[0].task.train, trainers[0].evaluator.base_candidates.chunks
    images, labels = torch.tensor(train.views[0].features), torch.tensor(train.labels)

    def step() -> None:
        texts = tower.encode(classes, torch.stack([each.model.train()().context for each in trainers]))
        logits = tower.logit_scale * images @ functional.normalize(texts, dim=-1).mT
        functional.cross_entropy(logits.flatten(0, 1), labels.repeat(_SHARING)).mul(_SHARING).backward()
        for each in trainers:
            each.optimizer.step()
            each.optimizer.zero_grad()

    return median_seconds(step, 21) / _SHARING


def main() -> None:
    keep_freed_memory()  # for both sides
    models = {"clip": random_model("clip")}
    print(f"B/16, float32, {torch.get_num_threads()} threads\n")
    print("| 50 classes, batch 4 | Plain | pretune | Ratio | Difference in the loss |")
    for method in TUNED:
        print(compare_tuned(models["clip"], method), flush=True)
    if sys.argv[1:] == ["towers"]:
        return
    models["siglip"] = random_model("siglip")
    print("\n| Step | Plain | Cached | pretune | Ratio | To the cached | Without oneDNN | bfloat16 | Gradient error |")
    for family, method, classes in CASES:
        print(f"| {family} {compare(models[family], method, classes)}", flush=True)
    print(f"\npre, 5 classes: {shared_step(models['clip']):.3f} s a trial if {_SHARING} share a pass")
    print(product_rate(models["clip"]))


if __name__ == "__main__":
    main()
