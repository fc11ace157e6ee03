"""What a reduced precision does to zero-shot and to the classifier's first head, on the development sets.

python benchmarks/precision.py SETS [int8 bfloat16]

SETS is what development_sets.py wrote. Each figure is a balanced accuracy less that of float32, on the images that were
not fitted on. A few close calls decide it, so zero-shot is a mean over templates, and the head one over draws.
"""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev

import torch
from rivals import SETTINGS, backbone, features_of
from sklearn.metrics import balanced_accuracy_score
from torch import Tensor
from torch.nn import functional

from pretune.config.request import load_definition
from pretune.data.sources import load_dataset
from pretune.features.texts import template_features
from pretune.parts.core.arguments import Scored, Shots
from pretune.parts.heads.kernel import Kernel

_DRAWS, _SHOTS, _SCALE = 20, (2, 8, 16), 100.0
_FIRST = load_definition("classifier", {}, searching=False).space
PARAMS = _FIRST.registry.configure(_FIRST.fixed)
TEMPLATES = (
    "a photo of a {}.",
    "{}",
    "a picture of a {}.",
    "an image of the {}.",
    "a close-up photo of a {}.",
    "a blurry photo of the {}.",
    "a good photo of a {}.",
    "this is a {}.",
)


def head_score(fitted_in: list[Tensor], used_in: list[Tensor], labels: Tensor, text: Tensor, is_shot: Tensor) -> float:
    head, shots = Kernel(PARAMS), labels[is_shot]
    own, further = (each[None, is_shot] for each in fitted_in)
    head.fitted = head.fit(Shots(own, shots, shots.bincount(), _SCALE, {}, text, {"": further}))
    own, further = (each[~is_shot] for each in used_in)
    scored = Scored(_SCALE * own @ text.T, own, _SCALE, torch.arange(len(text)), {}, None, further={"": further})
    return float(100 * balanced_accuracy_score(labels[~is_shot], head.scores(scored).argmax(dim=1)))


def differences(folder: Path, precision: str) -> dict[str, float]:
    dataset, tower = load_dataset(str(folder)), backbone(SETTINGS.backbone).text
    examples = [*dataset.train, *dataset.val, *dataset.test]
    labels = torch.tensor([each.label for each in examples])
    exact, reduced = ([*map(torch.from_numpy, features_of(examples, each))] for each in (None, precision))
    found = defaultdict[str, list[float]](list)
    texts = [template_features((template,), dataset.classes, tower) for template in TEMPLATES]
    for text in texts:
        ours, theirs = (balanced_accuracy_score(labels, (each[0] @ text.T).argmax(dim=1)) for each in (reduced, exact))
        found["Zero-shot"].append(100 * (ours - theirs))
    found["Zero-shot, the plain template alone"] = found["Zero-shot"][:1]
    for shots in _SHOTS * _DRAWS:
        is_shot = torch.zeros_like(labels, dtype=torch.bool)
        for label in labels.unique():
            own = (labels == label).nonzero()[:, 0]
            is_shot[own[torch.randperm(len(own))[:shots]]] = True
        usual = head_score(exact, exact, labels, texts[0], is_shot)
        pairs = {"Fitted and used": (reduced, reduced), "Only fitted": (reduced, exact), "Only used": (exact, reduced)}
        for name, (fitted_in, used_in) in pairs.items():
            found[name].append(head_score(fitted_in, used_in, labels, texts[0], is_shot) - usual)
    for name, ours, theirs in zip(("CLIP", "DINOv2"), reduced, exact, strict=True):
        found[f"{name}'s cosine"] = functional.cosine_similarity(ours, theirs).tolist()
    return {name: fmean(each) for name, each in found.items()}


def main() -> None:
    sets, *precisions = sys.argv[1:]
    for precision in precisions or ["int8"]:
        torch.manual_seed(0)
        by_set = [differences(folder, precision) for folder in sorted(Path(sets).iterdir())]
        for name in by_set[0]:
            values = [each[name] for each in by_set]
            error = stdev(values) / len(values) ** 0.5
            print(f"{precision}, {name}: {fmean(values):+.4f}, with a standard error of {error:.4f}", flush=True)


if __name__ == "__main__":
    main()
