"""Time training steps on the CPU beside the plain loop of `baseline.py`."""

import copy
from typing import Any

import numpy as np
import torch
from baseline import PlainLoop
from workload import class_names, median_seconds, random_model, step_of, trainer_for

from pretune.allocator import keep_freed_memory
from pretune.backbone.compute import CPU, best_compute
from pretune.backbone.linear import FrozenLinear
from pretune.prompts.sentences import prompt_sentences
from pretune.training.cost import measure

CASES = (("clip", "pre", 5), ("clip", "pre", 50), ("clip", "cocoop", 50), ("clip", "maple", 50), ("siglip", "pre", 5))
_SHARING = 4


def compare(model: Any, method: str, classes: int) -> str:
    trainer = trainer_for(model, classes, CPU, method=method)
    plain = PlainLoop(model, copy.deepcopy(trainer.model), class_names(classes), CPU)
    [images], tower = trainer.task.train.views, trainer.task.image_tower
    assert tower
    clips = np.concatenate(images.pixels) if images.pixels else np.zeros((len(images), 3, 224, 224), np.uint8)
    pixels = tower.preprocess.normalise(torch.tensor(clips))
    labels = torch.tensor(trainer.task.train.labels)
    cached = None if images.pixels else torch.tensor(images.features)

    # The first step warms both up, and shows that they do the same work.
    (step := step_of(trainer))()
    plain.step(pixels, labels, cached)
    ours, theirs = trainer.model.context.grad, plain.prompt.context.grad
    assert ours is not None
    assert theirs is not None
    error = ((ours - theirs).norm() / theirs.norm()).item()

    whole = median_seconds(lambda: plain.step(pixels, labels), 3)
    text_only = whole if cached is None else median_seconds(lambda: plain.step(pixels, labels, cached), 3)
    fast = median_seconds(step, 11)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        same_library = median_seconds(step, 5)
    halved = median_seconds(step_of(trainer_for(model, classes, best_compute("bfloat16", gpu=False), method=method)), 5)
    return (
        f"{method}, {classes} classes, batch {len(labels)} | {whole:.2f} s | {text_only:.2f} s | {fast:.3f} s "
        f"| {whole / fast:.1f} | {text_only / fast:.1f} | {whole / same_library:.1f} | {halved:.3f} s | {error:.0e} |"
    )


def product_rate(model: Any) -> str:
    """Count only the products that the step needs, and hold them against the best library's on large matrices."""
    x, weight = torch.randn(2, 2048, 2048)
    layer = FrozenLinear(weight)
    own, stock = (2 * 2048**3 / median_seconds(each, 21) for each in (lambda: layer(x), lambda: x @ weight))
    trainer = trainer_for(model, 500, CPU, method="pre")
    (step := step_of(trainer))()
    scorer = trainer.scorers()[0]
    flops = 2 * measure(lambda: scorer.text_tower.encode(scorer.classes, scorer.learned.context)).flops
    seconds = median_seconds(step, 7)
    return (
        f"pre, 500 classes: {seconds:.2f} s a step, {flops / seconds / 1e9:.0f} GFLOP/s, which is "
        f"{flops / seconds / max(own, stock):.0%} of the best product rate "
        f"(pretune's {own / 1e9:.0f} GFLOP/s, torch.mm's {stock / 1e9:.0f})"
    )


def sharing(model: Any) -> str:
    """Time the frozen tower, forward and back, on one trial's context and on several at once."""
    trainer = trainer_for(model, 5, CPU, method="pre")
    tower = trainer.tower
    chunks = tower.prepare(prompt_sentences(trainer.params, class_names(5), tower.tokenizer))

    def seconds(trials: int) -> float:
        contexts = trainer.model.context.expand(trials, -1, -1)
        return median_seconds(lambda: tower.encode(chunks, contexts).sum().backward(), 21) / trials

    return (
        f"The tower at 5 classes: {seconds(1):.4f} s alone, {seconds(_SHARING):.4f} s each if {_SHARING} share a pass"
    )


def main() -> None:
    keep_freed_memory()  # for both sides
    models = {family: random_model(family) for family in ("clip", "siglip")}
    print(f"B/16, float32, {torch.get_num_threads()} threads\n")
    print("| Step | Plain | Cached | pretune | Ratio | To the cached | Without oneDNN | bfloat16 | Gradient error |")
    for family, method, classes in CASES:
        print(f"| {family} {compare(models[family], method, classes)}", flush=True)
    print("", product_rate(models["clip"]), sharing(models["clip"]), sep="\n")


if __name__ == "__main__":
    main()
