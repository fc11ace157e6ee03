"""How well near-copies are found, what that costs, and whether a classifier's claim then holds on later photos.

python benchmarks/groups.py errors DATA...
python benchmarks/groups.py later GROCERY [--set near_copies=false --set stratify=false]
python benchmarks/groups.py copies DATA...
python benchmarks/groups.py scale FOLDER 12500 25000 50000 100000

GROCERY is the `dataset` folder of the Grocery Store Dataset. FOLDER holds images in folders, at any depth.
"""

import argparse
import csv
import os
import random
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean

from PIL import Image, ImageOps
from sklearn.metrics import balanced_accuracy_score

import pretune
from pretune.data.dataset import SPLITS, Example, Grouping, Placement
from pretune.data.draw import by_label
from pretune.data.files import is_image
from pretune.data.groups.splitting import split_by_groups
from pretune.data.sources import load_dataset
from pretune.decision.quality import Estimate, Quality

Rows = list[tuple[Path, str]]
"""Images with their classes."""

_PRODUCTS, _PHOTOS, _LATER_PHOTOS = 12, 20, 20
_A_CLASS, _COPIED = 150, 50


def cropped(image: Image.Image, share: float) -> Image.Image:
    left, top = (random.random() * share * side for side in image.size)
    return image.crop((left, top, left + (1 - share) * image.width, top + (1 - share) * image.height))


COPIES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "Half size": lambda image: image.resize((image.width // 2, image.height // 2)),
    "Recompressed": lambda image: image,
    "Mirrored": ImageOps.mirror,
    "Cropped 10%": lambda image: cropped(image, 0.1),
    "Cropped 20%": lambda image: cropped(image, 0.2),
}


def copy_of(path: Path, kind: str, scratch: Path) -> Path:
    file = scratch / f"{random.getrandbits(64):x}.jpg"
    COPIES[kind](Image.open(path).convert("RGB")).save(file, quality=50 if kind == "Recompressed" else 85)
    return file


def table_of(rows: Rows, scratch: Path) -> str:
    table = Path(tempfile.mkdtemp(dir=scratch)) / "labels.csv"
    with table.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *((path.absolute(), label) for path, label in rows)])
    return str(table)


def first_rows(source: str, a_class: int) -> Rows:
    """In the order of their names, so that frames stay beside each other."""
    dataset = load_dataset(source)
    every = sorted((each for split in SPLITS for each in getattr(dataset, split)), key=lambda each: each.name)
    firsts = (each for own in [*by_label(every).values()][:10] for each in own[:a_class])
    return [(Path(each.location), dataset.classes[each.label]) for each in firsts]


def groups_of(table: str) -> dict[Path, str]:
    split = split_by_groups(
        load_dataset(table), table, Grouping(), pooled=True, earlier=Placement(), steps=lambda *_: None
    )
    every: list[Example] = [*split.train, *split.test]
    return {Path(each.location): each.group or each.name for each in every}


def errors(sources: list[str], scratch: Path) -> None:
    """Count the groups of the data as it is, and then the made copies that join their originals."""
    print(f"| Data | Images | Groups | Largest | {' | '.join(COPIES)} |")
    for source in sources:
        rows = first_rows(source, _A_CLASS)
        sizes = Counter(groups_of(table_of(rows, scratch)).values())
        chosen = {kind: random.sample(rows, _COPIED) for kind in COPIES}
        made = [(kind, *row, copy_of(row[0], kind, scratch)) for kind in COPIES for row in chosen[kind]]
        group = groups_of(table_of([*rows, *((copy, label) for _, _, label, copy in made)], scratch))
        found = Counter(kind for kind, path, _, copy in made if group[path.absolute()] == group[copy])
        shares = " | ".join(f"{found[kind] / _COPIED:.0%}" for kind in COPIES)
        print(
            f"| {Path(source).name} | {len(rows):,} | {len(sizes):,} | {max(sizes.values())} | {shares} |", flush=True
        )


def classifier_of(rows: Rows, overrides: dict[str, str], scratch: Path) -> tuple[Path, Quality]:
    table = table_of(rows, scratch)
    out, store = Path(table).with_name("out"), f"sqlite:///{scratch}/mlflow.db"
    given = {"data": table, "trials": "5", **overrides}
    quality = pretune.run_search("classifier", overrides=given, out=out, tracking_uri=store).classifier
    assert isinstance(quality, Quality)
    return out, quality


def claims(estimates: Iterable[Estimate | None]) -> str:
    return " | ".join(f"{each.balanced:.1f} ({each.low:.1f} to {each.high:.1f})" for each in estimates if each)


def later(grocery: Path, draws: int, overrides: dict[str, str], scratch: Path) -> None:
    """Train on the first training photos of some products, and score on the first of the set's own test photos.

    A mixed draw takes any products. An alike one takes a run of them in the set's order, such as apples or juices.
    """
    products = sorted({path.parent.relative_to(grocery / "train") for path in (grocery / "train").rglob("*.jpg")})
    products = [each for each in products if (grocery / "test" / each).is_dir()]
    print("| Draw | Groups | Test fifth | Folds | Later photos | False alarms |")
    for kind, seed in product(("Mixed", "Alike"), range(1, draws + 1)):
        first = (seed - 1) * len(products) // draws
        drawn = random.Random(seed).sample(products, _PRODUCTS) if kind == "Mixed" else products[first:][:_PRODUCTS]
        own, new = (
            [(path, each.name) for each in drawn for path in sorted((grocery / split / each).glob("*.jpg"))[:count]]
            for split, count in (("train", _PHOTOS), ("test", _LATER_PHOTOS))
        )
        out, quality = classifier_of(own, overrides, scratch)
        answers = pretune.load_prompt(out).predict([path for path, _ in new])
        accuracy = 100 * balanced_accuracy_score([label for _, label in new], [each.label for each in answers])
        alarms = fmean(bool(each.unknown) for each in answers)
        estimates = (quality.test, quality.cross_validated)
        groups = sum(each.groups for each in estimates if each)
        print(f"| {kind} {seed} | {groups} | {claims(estimates)} | {accuracy:.1f} | {alarms:.1%} |", flush=True)


def copies(sources: list[str], overrides: dict[str, str], scratch: Path) -> None:
    """Compare the claims before and after each image gets three copies. The first data also gets meaningless labels."""
    cases = {Path(source).name: first_rows(source, 12) for source in sources}
    photos = random.sample(next(iter(cases.values())), 48)
    cases["Meaningless labels"] = [(path, f"kind {'abcd'[at % 4]}") for at, (path, _) in enumerate(photos)]
    print("| Data | Test fifth | Folds | Test fifth, with copies | Folds, with copies |")
    for name, rows in cases.items():
        kinds = ("Half size", "Mirrored", "Cropped 10%")
        more = [(copy_of(path, kind, scratch), label) for path, label in rows for kind in kinds]
        qualities = [classifier_of(each, overrides, scratch)[1] for each in (rows, [*rows, *more])]
        print(f"| {name} | {' | '.join(claims([each.test, each.cross_validated]) for each in qualities)} |", flush=True)


def timed(table: str) -> tuple[float, int, float]:
    start = time.perf_counter()
    groups = len({*groups_of(table).values()})
    if sys.platform != "linux":
        raise SystemExit("The peak memory is read as Linux reports it.")
    return time.perf_counter() - start, groups, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def scale(folder: Path, sizes: list[int], scratch: Path) -> None:
    """Each size has a fresh process and an empty cache."""
    walk = os.walk(folder, followlinks=True)
    paths = sorted(Path(parent, name) for parent, _, names in walk for name in names if is_image(name))
    random.shuffle(paths)
    print("| Images | Groups | Seconds | Milliseconds an image | Peak memory |")
    for size in sizes:
        os.environ["PRETUNE_CACHE"] = tempfile.mkdtemp(dir=scratch)
        table = table_of([(path, f"class {path.parent.name}") for path in paths[:size]], scratch)
        with ProcessPoolExecutor(1) as process:
            seconds, groups, memory = process.submit(timed, table).result()
        print(f"| {size:,} | {groups:,} | {seconds:.0f} | {1000 * seconds / size:.1f} | {memory:.2f} GB |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["errors", "later", "copies", "scale"])
    parser.add_argument("data", nargs="+")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    overrides, (first, *others) = dict(each.split("=", 1) for each in arguments.set), arguments.data
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        match arguments.what:
            case "errors":
                errors(arguments.data, Path(folder))
            case "later":
                later(Path(first), arguments.draws, overrides, Path(folder))
            case "copies":
                copies(arguments.data, overrides, Path(folder))
            case "scale":
                scale(Path(first), [*map(int, others)], Path(folder))


if __name__ == "__main__":
    main()
