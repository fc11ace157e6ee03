"""Searches that are written by hand, and their reports as a reader meets them."""

import base64
import csv
import io
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
from PIL import Image
from rich.console import Console
from watching import Spy

from pretune.config.settings import DEFAULTS, SETTINGS
from pretune.data.listing import Listing
from pretune.decision.search import Search
from pretune.features.needs import VARIED
from pretune.parts.core.registry import BUILT_IN
from pretune.report.leaderboard import summary
from pretune.report.page.writing import write_report
from pretune.results import (
    Balanced,
    Cost,
    EpochScore,
    FullResult,
    Predictions,
    Provenance,
    Score,
    harmonic_mean,
    tie_broken,
)
from pretune.store.folder import SearchFolder
from pretune.store.manifest import Manifest, SpaceVersion
from pretune.store.run import Run
from pretune.training.task import cost_refusal

ZERO_SHOT = {"method": "zeroshot", "template": "a <i>{}</i> $^$"}
LISTING = Listing(list("abcd"), 2, [f"{at}.png" for at in range(8)], [0, 0, 1, 1, 2, 2, 3, 3])
RATES = {"low": 0.001, "high": 0.1, "log": True}


class Page(HTMLParser):
    """A report as its reader meets it."""

    def __init__(self, folder, **options):
        super().__init__()
        self.tags, self.text, self._section, self.spy = [], {"": ""}, "", Spy()
        self.files = write_report(Search.open(folder), options.pop("out", None), self.spy, **options)
        self.feed(self.files[0].read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "section":
            self._section = dict(attributes)["id"]
            self.text[self._section] = ""

    def handle_data(self, data):
        self.text[self._section] += data

    def table(self, name, *columns):
        with self.files[0].with_name(f"{name}.csv").open(encoding="utf-8", newline="") as file:
            return [tuple(row[column] for column in columns) for row in csv.DictReader(file)]

    def chart(self, description):
        [source] = (each["src"] for tag, each in self.tags if tag == "img" and description in each["alt"])
        return base64.b64decode(source.split(",")[1]).decode()

    @property
    def thumbnails(self):
        tiles = (each for tag, each in self.tags if tag == "img" and "title" in each)
        return {each["title"]: Image.open(io.BytesIO(base64.b64decode(each["src"].split(",")[1]))) for each in tiles}


def terminal(folder):
    """Return the closing summary, with single spaces between its columns."""
    console = Console(file=io.StringIO(), width=200, markup=False)
    console.print(*summary(Search.open(folder)), sep="")
    return "\n".join(" ".join(line.split()) for line in console.file.getvalue().splitlines())


def pre(**given):
    """Return a configuration, of PRE unless another method is given."""
    return BUILT_IN.configure({"method": "pre", "epochs": 6, "lr": 0.01} | given) | given


def manifest_of(datasets, given, *, earlier=(), **more):
    """Return one with these settings and parameters, which expects no baseline."""
    parameters = {
        key: value for key, value in given.items() if key not in SETTINGS or (isinstance(value, list) and key in VARIED)
    }
    settings = (
        DEFAULTS
        | {"average_seeds": False}
        | {key: value[0] if key in parameters else value for key, value in given.items() if key in SETTINGS}
    )
    return Manifest(
        search_id="id",
        name="search",
        settings=settings,
        spaces=[SpaceVersion(each, 86_400 * day) for day, each in enumerate([*earlier, parameters])],
        planned=given.get("trials", 2),
        datasets=datasets,
        fingerprints={name: {"16/1": name} for name in datasets},
        backbones={settings["backbone"]: ""},
        provenance=Provenance(select_on=settings["select_on"]),
        **more,
    )


def by_hand(path, listings=None, *, earlier=(), manifest=None, **settings):
    """Start a folder, and return the call that adds a run to it. Scores are pairs of Base and New.

    All is 10 under the lower of the two. `earlier` has the parameters of the space's earlier versions.
    """
    folder, listings = SearchFolder(path), listings or {"toy": LISTING}
    identity = {"data": [*listings], "method": "pre", "epochs": 6, "lr": [0.01, 0.1]} | settings
    stored = manifest_of([*listings], identity, earlier=earlier, **manifest or {})
    provenance, metric = stored.provenance, settings.get("objective", "h")
    folder.save_manifest(stored, listings)

    def score(base=None, new=None):
        if not new:
            return Score(base and float(base))
        return Score(float(base), float(new), round(harmonic_mean(base, new), 2), min(base, new) - 10.0)

    def add(role, number, val, test=(), *, params=None, state="complete", epochs=6, given=None, gflops=None, **more):
        if (source := more.pop("source", None)) is not None:
            more["sources"] = [("trial", source)]
        run = Run(role, number, params or pre(), more.get("draw", 1), **{"shots": 16, "draw": 1} | more)
        cost, results = gflops and Cost(round(gflops * 1e9)), {}
        if val:
            figure, tests = getattr(score(*val), metric) or float(val[0]), test if isinstance(test, list) else [test]
            objective = tie_broken(figure, 0.5)
            run.curve = [EpochScore(epoch, 1.0, score(*val), objective) for epoch in range(1, epochs + 1)]
            for (name, listing), each in zip(listings.items(), tests, strict=True):
                balanced = None if val[1:] else Balanced(figure, each[0] - 1.0)
                answers = np.array(given or listing.labels)
                tested = Predictions(answers, answers if metric == "all" else None) if each and len(answers) else None
                results[name] = FullResult(
                    score(*val), score(*each), objective, 1, 1, balanced, provenance, cost, tested=tested
                )
        elif cost:
            state, run.failure, run.error = "failed", "too_costly", cost_refusal(cost, settings["max_gflops"])
        run.end(state, results)
        folder.save(replace(run, started=run.ended - 1), results)

    return add


def half_confirmed(path):
    """Many parameters, and a first fresh seed on which both leaders fall, the best one furthest."""
    space = {"context_length": [4, 8, 16], "encoder": ["bilstm", "transformer", "mlp"], "shared": [True, False]}
    space |= {"residual": [True, False], "bottleneck": [64, 128], "lr": RATES}
    add = by_hand(path, confirm=True, trials=3, **space)
    first, second = pre(encoder="mlp", bottleneck=128, lr=0.0912), pre(encoder="transformer", lr=0.00234)
    add("baseline", 0, (55, 55), (54, 54), params=ZERO_SHOT | {"template": "a centered photo of {}."}, epochs=1)
    add("baseline", 1, (60, 60), (61, 61))
    add("trial", 0, (80, 80), (78, 78), params=first)
    add("trial", 1, (75, 75), (74, 74), params=second)
    add("trial", 2, None, state="failed", error="Training diverged.", params=pre(lr=0.1))
    add("confirmation", 0, (33, 33), (31, 31), params=first, source=0, draw=1001)
    add("confirmation", 1, (50, 50), (51, 51), params=second, source=1, draw=1001)
    add("confirmation", 2, None, state="running", draw=1001)
    return add


def defaults_won(path):
    """Every trial beats the defaults on the search's own seed, and none does on the fresh ones."""
    add = by_hand(path, confirm=True, trials=2, **{"confirm.top": 1, "confirm.seeds": 2})
    add("baseline", 0, (20, 20), (20, 20))
    for number, lr in enumerate((0.1, 0.05)):
        add("trial", number, (40 - number, 40), (41, 41), params=pre(lr=lr))
    for number, draw in enumerate((1001, 2001)):
        add("confirmation", 2 * number, (25, 25), (24, 24), params=pre(lr=0.1), source=0, draw=draw)
        add("confirmation", 2 * number + 1, (30, 30), (29, 29 + number), draw=draw)
    return add


def two_methods(path):
    """An equal budget under a limit on the cost, with a trial in every state."""
    space = {"method": ["coop", "pre"], "lr": RATES}
    add = by_hand(path, equal_budget="method", max_gflops=40, trials=6, **space)
    add("baseline", 0, (50, 50), (50, 50), params=ZERO_SHOT, epochs=1, gflops=10)
    add("baseline", 1, None, params=pre(lr=0.002), gflops=50)
    add("trial", 0, (70, 70), (71, 71), params=pre(method="coop"), gflops=10, seconds=50)
    add("trial", 1, (80, 80), (79, 79), params=pre(), gflops=30, seconds=100)
    add("trial", 2, (40, 40), (40, 40), params=pre(method="coop"), gflops=10, seconds=20, state="pruned", epochs=2)
    add("trial", 3, None, params=pre(lr=0.02), gflops=50, seconds=0.25)
    add("trial", 4, None, params=pre(method="coop", lr=0.1), state="failed", error="Training diverged.", seconds=5)
    add("trial", 5, (60, 60), (90, 90), params=pre(lr=0.05), gflops=35, seconds=100)
    return add


def edited(path):
    """The rate's range has moved, the encoder and the epochs have been fixed anew, and the backbone made a choice."""
    first = {"method": "pre", "encoder": ["bilstm", "mlp"], "epochs": 4, "lr": RATES}
    space = {"backbone": ["ViT-B-16:openai", "local-dir:/models/small"], "encoder": "bilstm", "shared": [True, False]}
    small, big = ({"backbone": name} for name in reversed(space["backbone"]))
    manifest = {"unvaried": big, "defaults": [pre(lr=0.002, **big)]}
    add = by_hand(path, earlier=[first], manifest=manifest, trials=20, lr=RATES | {"low": 0.1, "high": 1.0}, **space)
    add("baseline", 0, (66, 66), (66, 66), params=ZERO_SHOT, epochs=1)
    add("baseline", 1, (11, 11), (11, 11), params=pre(lr=0.002, epochs=4), epochs=4)
    add("baseline", 2, (52, 52), (52, 52), params=pre(lr=0.002, **big), space=2)
    add("baseline", 3, (68, 68), (68, 68), params=ZERO_SHOT | small, epochs=1, space=2)
    for number in range(10):
        old = pre(encoder=("mlp", "bilstm")[number % 2], epochs=4, lr=0.001 * 1.5**number)
        add("trial", number, (90 - 20 * (number % 2) - number, 80), (70, 70), params=old, epochs=4)
        new = pre(lr=0.1 * 1.25**number, shared=number < 5, **(small, big)[number % 2])
        add("trial", 10 + number, (50 + number, 50), (50, 50), params=new, space=2, seconds=30)
    return add


def grid(path):
    """Two cells on three seeds and two data sets. One run has failed."""
    settings = {"sampler": "grid", "seeds": [1, 2, 3], "asha": False, "trials": 6}
    add = by_hand(path, {"oxford_flowers": LISTING, "eurosat": LISTING}, **settings)
    add("baseline", 0, (50, 50), [(50, 50), (40, 60)], params=ZERO_SHOT, epochs=1)
    for number in range(5):
        scores = [(100 - 15 * number, 70), (40, 80 + number)]
        add("trial", number, (60 + number, 60), scores, params=pre(lr=(0.01, 0.1)[number % 2]), draw=1 + number // 2)
    add("trial", 5, None, params=pre(lr=0.1), state="failed", error="Training diverged.", draw=3)
    return add


def classifier(path):
    """Twelve classes of two images each, of which one is mistaken."""
    names, labels = [f"kind of household waste that goes into bin {at}" for at in range(12)], [*range(12)] * 2
    listing = Listing(names, 12, [], [], pool=[f"{at}.png" for at in range(24)], pool_labels=labels)
    by_hand(path, {"toy": listing}, select_on="cross_validation", base_classes="all", trials=1)("trial", 0, (96,), (1,))
    folder, sure = SearchFolder(path), np.full(24, 0.8, np.float32)
    [trial] = folder.runs()
    held_out = Predictions(np.array([1, *labels[1:]]), None, sure, sure)
    folder.save(trial, {"toy": FullResult(**vars(trial.result), held_out=held_out)})
