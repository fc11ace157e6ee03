"""Replay labelling on the development sets with the true labels as the user, and learn from the images that are left.

python benchmarks/labelling.py SETS LOG [--draws 10] [--parts labelling unlabelled]
python benchmarks/labelling.py SETS --speed

SETS is what development_sets.py wrote with --for-labelling. Each result goes into LOG at once, and is not computed
again. A score is the balanced test accuracy of the classifier's first head. With unlabelled images, that head's own
cross-validation chooses their weight. --speed times the page's screens on all the sets' images as one folder.
"""

import argparse
import json
import math
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any, Self

import numpy as np
import torch
from rivals import SETTINGS, backbone, encoder, features_of

from pretune.data.classes import Classes, arrange
from pretune.data.dataset import PLAIN_TEMPLATE, RANDOM, Example
from pretune.data.groups.splitting import groups_without_labels
from pretune.data.inspection import inspect
from pretune.data.sources import load_dataset
from pretune.features.images import Images
from pretune.features.texts import template_features
from pretune.labelling.advice import RANDOM_ONE_IN, UNANSWERED, Accuracy, Advice, Encoded, Guesser, Rows
from pretune.labelling.opening import open_session
from pretune.labelling.page import page_of
from pretune.labelling.suggestion import SCREEN, labelling_definition
from pretune.model.scorer import Candidates
from pretune.observer import Observer
from pretune.parts.core.arguments import Pool
from pretune.parts.core.registry import BUILT_IN
from pretune.process import keep_freed_memory
from pretune.results import Provenance
from pretune.training.cross_validation import CrossValidation
from pretune.training.sharing import SharedPasses
from pretune.training.task import Split, Task
from pretune.training.trainer import Trainer

FIRST_HEAD = labelling_definition({}).space.fixed | {"template": PLAIN_TEMPLATE}
[KEY] = SETTINGS.encoders or []
_LOPSIDED, _SHOTS = 20, 2

Scores = dict[str, float]


def pool_of(examples: list[Example]) -> Pool:
    own, further = map(torch.from_numpy, features_of(examples, "int8"))
    return Pool(own, {KEY: further})


def images_of(pool: Pool) -> Images:
    return Images(pool.features.numpy(), further={KEY: pool.further[KEY].numpy()})


@dataclass(frozen=True)
class Set:
    """A folder to be labelled, and test images."""

    classes: Classes
    pool: Pool
    labels: Rows
    groups: Rows
    test: Pool
    test_labels: Rows

    @classmethod
    def read(cls, folder: Path) -> Self:
        dataset = load_dataset(str(folder))
        every = sorted([*dataset.train, *dataset.val], key=lambda each: each.name)
        groups = groups_without_labels(inspect(every, lambda *_: None), lambda *_: None, near_copies=True)
        labels, test_labels = (np.array([each.label for each in part]) for part in (every, dataset.test))
        classes = arrange(dataset.classes, {}, "all")
        return cls(classes, pool_of(every), labels, np.array(groups), pool_of(dataset.test), test_labels)

    @cached_property
    def guesser(self) -> Guesser:
        tower = backbone(SETTINGS.backbone).text
        text = template_features((PLAIN_TEMPLATE,), self.classes.names, tower)
        return Guesser(BUILT_IN.configure(FIRST_HEAD), text, tower.logit_scale)

    @cached_property
    def _candidates(self) -> Candidates:
        names, parts = self.classes.names, BUILT_IN.parts_of(BUILT_IN.configure(FIRST_HEAD | {"self_training": True}))
        return Candidates.of(names, names, parts, backbone(SETTINGS.backbone).text, {})

    def drawn(self, generator: np.random.Generator, *, lopsided: bool = False) -> Rows:
        """Return the folder in a random order. If it is lopsided, its classes fall off evenly to a twentieth."""
        rows, sizes = generator.permutation(len(self.labels)), np.bincount(self.labels)
        if not lopsided:
            return rows
        by_size = np.lexsort((generator.random(len(sizes)), -sizes))
        wanted = np.round(sizes.max() * np.geomspace(1, 1 / _LOPSIDED, len(sizes))).astype(int)
        kept = [rows[self.labels[rows] == label][:count] for label, count in zip(by_size, wanted, strict=True)]
        return generator.permutation(np.concatenate(kept))

    def answers(self, shots: Rows, asked: Pool) -> Rows:
        head = self.guesser.fitted_to(self.pool.take(shots), torch.from_numpy(self.labels[shots]))
        return head(asked).argmax(dim=1).numpy()

    def score(self, shots: Rows) -> float:
        is_right = self.answers(shots, self.test) == self.test_labels
        return 100 * float(np.average(is_right, weights=1 / np.bincount(self.test_labels)[self.test_labels]))

    def taught(self, shots: Rows, unlabelled: Pool, seed: int) -> Trainer:
        """Return the first head with self-training, once its folds have chosen the weight."""
        model, split = backbone(SETTINGS.backbone), Split([images_of(self.pool.take(shots))], self.labels[shots])
        test = Split([images_of(self.test)], self.test_labels)
        task = Task(self.classes, split, split, test, model.identity, SETTINGS.resize, 1, Provenance())
        task = replace(task, encoders={KEY: encoder(KEY).identity}, unlabelled=images_of(unlabelled))
        task = replace(task, marks=np.stack([shots, shots], axis=1), groups=self.groups[shots])
        params = BUILT_IN.configure(FIRST_HEAD | {"self_training": True})
        folds = CrossValidation(
            partial(Trainer, params, tower=model.text, seed=seed, candidates=self._candidates), task, seed
        )
        SharedPasses(model.text).finish(folds.advancing(validate=True, shares=False))
        return folds.trainers[-1]

    def score_with_rest(self, shots: Rows, folder: Rows, seed: int) -> float:
        rest = folder[~np.isin(folder, shots)]
        return score_of(self.taught(shots, self.pool.take(rest), seed)) if len(rest) else self.score(shots)

    def labelled(self, folder: Rows, count: int, generator: np.random.Generator) -> tuple[Rows, Accuracy | None]:
        """Answer the page's screens until so many images have labels. Return those, and what the page then claims."""
        _, firsts, places = np.unique(self.groups[folder], return_index=True, return_inverse=True)
        is_drawn = generator.random(len(folder)) < 1 / RANDOM_ONE_IN
        encoded = Encoded(np.arange(len(folder)), self.pool.take(folder), firsts[places], is_drawn)
        labels, is_random = np.full(len(folder), UNANSWERED), np.zeros(len(folder), bool)
        advice = partial(Advice, encoded, self.guesser, labels, is_random)
        while questions := advice().questions(min(SCREEN, count - int((labels >= 0).sum()))):
            for each in questions:
                labels[each.image], is_random[each.image] = self.labels[folder[each.image]], each.picked == RANDOM
        return folder[labels >= 0], advice().accuracy()


def score_of(trainer: Trainer) -> float:
    result = trainer.evaluator.test().base
    assert result
    return result.balanced


def labelling(data: Set, _: Set, kind: str, seed: int) -> Scores:
    generator, classes = np.random.default_rng(seed), len(data.classes.names)
    folder = data.drawn(generator, lopsided=kind == "lopsided")
    ours, claimed = data.labelled(folder, 4 * classes, generator)
    scores = {
        "4 random": data.score(folder[: 4 * classes]),
        "4 on the page": data.score(ours),
        "and the rest": data.score_with_rest(ours, folder, seed),
        "8 random": data.score(folder[: 8 * classes]),
        "8 on the page": data.score(data.labelled(folder, 8 * classes, generator)[0]),
    }
    rest = folder[~np.isin(folder, ours)]
    truth = 100 * float(np.mean(data.answers(ours, data.pool.take(rest)) == data.labels[rest]))
    if claimed:
        scores |= {
            "Claimed less true": claimed.accuracy - truth,
            "Covered": 100 * (claimed.low <= truth <= claimed.high),
        }
    return scores


def unlabelled(data: Set, other: Set, kind: str, seed: int) -> Scores:
    generator, classes = np.random.default_rng(seed), np.unique(data.labels)
    folder = data.drawn(generator)
    shots = np.concatenate([folder[data.labels[folder] == label][:_SHOTS] for label in classes])
    if kind == "lopsided":
        folder = data.drawn(generator, lopsided=True)
    if kind == "lacking half":
        folder = folder[np.isin(data.labels[folder], generator.permutation(classes)[len(classes) // 2 :])]
    pool = data.pool.take(folder[~np.isin(folder, shots)])
    if kind == "half strangers":
        pool = Pool.of_all([pool, other.pool.take(other.drawn(generator)[: len(pool)])])
    trainer, alone = data.taught(shots, pool, seed), data.score(shots)
    part = next(part for part in trainer.parts if part.name == "self_training")
    scores = {"Shots alone": alone, "Gain": score_of(trainer) - alone, "Used": 100 * any(part.chosen.values())}
    part.chosen["unlabelled_weight"] = 1
    return scores | {"Gain unguarded": score_of(trainer) - alone}


PARTS: dict[str, tuple[Callable[[Set, Set, str, int], Scores], tuple[str, ...]]] = {
    "labelling": (labelling, ("balanced", "lopsided")),
    "unlabelled": (unlabelled, ("balanced", "lopsided", "lacking half", "half strangers")),
}


def show(results: list[dict[str, Any]]) -> None:
    """Beside each mean is half its 95% interval over the draws."""
    tables = defaultdict[str, dict[str, list[Scores]]](lambda: defaultdict(list))
    for each in results:
        scores = each["scores"]
        if "8 random" in scores:
            scores |= {
                f"{name}, less 8 random": scores[name] - scores["8 random"]
                for name in ("4 on the page", "and the rest")
            }
        tables[f"{each['part']}, {each['kind']}"][each["set"]].append(scores)
    for title, by_set in tables.items():
        names = [*dict.fromkeys(name for draws in by_set.values() for scores in draws for name in scores)]
        print(f"\n| {title} | {' | '.join(names)} |")
        rows = {name: [_summary(draws, column) for column in names] for name, draws in by_set.items()}
        rows["Mean"] = [
            (fmean(mean for mean, _ in column), math.hypot(*(noise for _, noise in column)) / len(column))
            for column in zip(*rows.values(), strict=True)
        ]
        for name, row in rows.items():
            print(f"| {name} | {' | '.join(f'{mean:.1f} ± {noise:.1f}' for mean, noise in row)} |")


def _summary(draws: list[Scores], name: str) -> tuple[float, float]:
    from scipy.stats import t

    values = [scores[name] for scores in draws if name in scores]
    return fmean(values), t.ppf(0.975, len(values) - 1) * stdev(values) / math.sqrt(len(values))


def screen_seconds(sets: Path) -> Iterator[str]:
    """From the last answer of a screen to the next screen with its images, through the page's server."""
    names = sorted({folder.name for folder in sets.glob("*/train/*")})
    with tempfile.TemporaryDirectory() as scratch:
        session = open_session(sets, names, Path(scratch, "labels.csv"), labelling_definition({}), Observer())
        start = time.perf_counter()
        session.encoding.run(set(), Observer())
        took = time.perf_counter() - start
        yield f"{session.encoding.done:,} images of {len(names)} classes are ready in {took:.0f} s."
        client, answers, seconds = page_of(session).test_client(), list[dict[str, Any]](), []
        for screen in range(1, 85):
            start = time.perf_counter()
            assert client.post("/answers", json=answers).status_code == 200
            cards = client.get("/screen?view=label").get_json()["cards"]
            assert all(client.get(f"/images/{card['image']}").status_code == 200 for card in cards)
            seconds.append(time.perf_counter() - start)
            answers = [{"image": card["image"], "label": Path(card["path"]).parent.name} for card in cards]
            if screen % 21 == 0:
                yield f"Up to {SCREEN * screen} labels: {median(seconds):.2f} s, and at most {max(seconds):.2f} s."
                seconds = []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path)
    parser.add_argument("log", type=Path, nargs="?")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--parts", nargs="*", default=[*PARTS], choices=[*PARTS])
    parser.add_argument("--speed", action="store_true")
    arguments = parser.parse_args()
    keep_freed_memory()
    if arguments.speed:
        print(*screen_seconds(arguments.sets), sep="\n")
        return
    arguments.log.touch()
    results = [*map(json.loads, arguments.log.read_text().splitlines())]
    done = {(each["part"], each["kind"], each["set"], each["draw"]) for each in results}
    sets = {folder.name: Set.read(folder) for folder in sorted(arguments.sets.iterdir())}
    others = dict(zip(sets, [*[*sets.values()][1:], next(iter(sets.values()))], strict=True))
    for part in arguments.parts:
        measure, kinds = PARTS[part]
        for key in ((part, kind, name, draw) for kind in kinds for name in sets for draw in range(arguments.draws)):
            if key not in done:
                _, kind, name, draw = key
                scores = measure(sets[name], others[name], kind, draw)
                results.append(dict(zip(("part", "kind", "set", "draw"), key, strict=True)) | {"scores": scores})
                with arguments.log.open("a") as log:
                    print(json.dumps(results[-1]), file=log)
    show(results)


if __name__ == "__main__":
    main()
