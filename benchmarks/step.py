"""Time a PRE step beside a plain open_clip loop that encodes the images and 77 positions a class every step.

python benchmarks/step.py [--classes 5 50] [--no-onednn]
"""

import argparse
import copy
import logging
import statistics
import time
from collections.abc import Callable
from typing import Any

import open_clip
import torch
from torch import Tensor
from torch.nn import functional
from workload import BATCH, class_names, random_model, trainer_for

from pretune.backbone.compute import Compute, best_compute


class PlainLoop:
    """The step of the published code: the same prompt model and optimiser, on open_clip's own towers."""

    def __init__(self, model: Any, prompt: torch.nn.Module, names: list[str], compute: Compute) -> None:
        self.model, self.prompt = model, prompt
        self.autocast = torch.autocast(compute.device, compute.dtype, enabled=compute.dtype != torch.float32)
        self.ids = open_clip.tokenize([f"a photo of a {name}." for name in names]).to(compute.device)
        self.words = model.token_embedding(self.ids)
        self.optimizer = torch.optim.SGD(prompt.parameters(), 0.002, momentum=0.9, weight_decay=5e-4)

    def encode_images(self, pixels: Tensor) -> Tensor:
        with self.autocast:
            features: Tensor = self.model.encode_image(pixels, normalize=True).float()
        return features

    def step(self, features: Tensor, labels: Tensor) -> None:
        model, context = self.model, self.prompt().context.expand(len(self.ids), -1, -1)
        with self.autocast:
            x = torch.cat([self.words[:, :1], context, self.words[:, 5:]], dim=1) + model.positional_embedding
            x = model.ln_final(model.transformer(x, attn_mask=model.attn_mask))
            text = x[torch.arange(len(x)), self.ids.argmax(dim=-1)] @ model.text_projection
        logits = model.logit_scale.exp() * features @ functional.normalize(text.float(), dim=-1).T
        self.optimizer.zero_grad()
        functional.cross_entropy(logits, labels).backward()
        self.optimizer.step()


def median_seconds(step: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        step()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(model: Any, classes: int, compute: Compute, onednn: bool) -> str:
    names, labels = class_names(classes), torch.arange(BATCH, device=compute.device) % classes
    pixels = torch.randn(BATCH, 3, 224, 224, device=compute.device)
    features = model.encode_image(pixels, normalize=True)
    trainer = trainer_for("pre", model, names, features, labels, compute)
    plain = PlainLoop(model, copy.deepcopy(trainer.model), names, compute)

    # The first step warms both up, and shows that they do the same work.
    trainer.step(trainer.task.train.views[0], labels)
    plain.step(features, labels)
    ours, theirs = (next(prompt.parameters()).grad for prompt in (trainer.model, plain.prompt))
    assert ours is not None
    assert theirs is not None
    error = ((ours - theirs).norm() / theirs.norm()).item()

    whole = median_seconds(lambda: plain.step(plain.encode_images(pixels), labels), 3)
    text_only = median_seconds(lambda: plain.step(features, labels), 3)
    with torch.backends.mkldnn.flags(enabled=onednn, allow_tf32=None):
        fast = median_seconds(lambda: trainer.step(trainer.task.train.views[0], labels), 21)
    return (
        f"| {classes} | {whole:.2f} s | {text_only:.2f} s | {fast:.3f} s "
        f"| {whole / fast:.0f} | {text_only / fast:.0f} | {error:.0e} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, nargs="+", default=[5, 50])
    parser.add_argument("--no-onednn", action="store_true", help="give pretune the plain loop's matrix library")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    compute = best_compute()
    model = random_model("clip").to(compute.device)
    print(f"ViT-B/16, batch {BATCH}, {compute.device}, {compute.precision}, {torch.get_num_threads()} threads\n")
    print("| Classes | Plain loop | Its text part | pretune | Ratio | Ratio to the text part | Gradient error |")
    print("| --- " * 7 + "|")
    for classes in arguments.classes:
        print(compare(model, classes, compute, not arguments.no_onednn), flush=True)


if __name__ == "__main__":
    main()
