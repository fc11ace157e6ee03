"""Cut the twelve development sets small, each as folders `train` and `test` of class folders.

python benchmarks/development_sets.py SOURCES OUT [--for-searches | --for-labelling]

With --for-searches they are larger, so that draws of 16 shots differ, and have a folder `val` too. With
--for-labelling, `train` is a pool of up to 100 images a class.
SOURCES has a folder of each name in `SETS`. docs/measurements.md says where each comes from.
"""

import argparse
import random
import shutil
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

Classes = dict[str, list[Path]]

_TRAINED, _TESTED, _CLASSES = 16, 16, 10
_FOR_SEARCHES = {"train": 24, "val": 8, "test": 24}
_FOR_LABELLING = {"train": 100, "test": 24}
_SIGNS = {
    1: "speed limit 30 sign",
    2: "speed limit 50 sign",
    4: "speed limit 70 sign",
    5: "speed limit 80 sign",
    9: "no overtaking sign",
    11: "priority at the next crossing sign",
    13: "give way sign",
    18: "general danger sign",
    25: "road works sign",
    38: "keep right sign",
}
_CELLS = {0: "sound solar cell", 1: "mildly defective solar cell", 3: "defective solar cell"}


def folders(source: Path, pattern: str = "*/*.*") -> Classes:
    classes = defaultdict[str, list[Path]](list)
    for file in sorted(source.glob(pattern)):
        classes[file.parent.name].append(file)
    return classes


def first(classes: Classes) -> Classes:
    return dict([*classes.items()][:_CLASSES])


def traffic_signs(source: Path) -> Classes:
    """One frame of each track, since a track shows one sign."""
    return {name: sorted(source.glob(f"Images/{number:05}/*_00020.ppm")) for number, name in _SIGNS.items()}


def solar_cells(source: Path) -> Classes:
    rows = [line.split() for line in (source / "labels.csv").read_text().splitlines()]
    return {
        name: [source / path for path, share, _ in rows if round(3 * float(share)) == thirds]
        for thirds, name in _CELLS.items()
    }


def tiles(source: Path) -> Classes:
    """One exposure of each tile."""
    found = {each.name[3:].lower(): sorted(each.glob("Imgs/exp[14]_*.jpg")) for each in sorted(source.glob("MT_*"))}
    return {f"{name} tile": files for name, files in found.items() if len(files) > _TRAINED}


SETS: dict[str, Callable[[Path], Classes]] = {
    "caltech": folders,
    "cifar": lambda source: first(folders(source)),
    "clothing": folders,
    "dtd": folders,
    "elpv": solar_cells,
    "eurosat": folders,
    "grocery": lambda source: first(folders(source, "train/*/*/*/*.jpg")),
    "gtsrb": traffic_signs,
    "rsscn": lambda source: {name[1:]: files for name, files in folders(source).items()},
    "signs": lambda source: {f"hand sign for {name}": files for name, files in folders(source).items()},
    "tiles": tiles,
    "trash": folders,
}


def shared_out(files: list[Path], counts: dict[str, int]) -> Classes:
    """A class with too few images keeps the splits' proportions."""
    share, splits, first = min(1, len(files) / sum(counts.values())), {}, 0
    for split, count in counts.items():
        splits[split] = files[first : first + round(share * count)]
        first += len(splits[split])
    return splits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--for-searches", dest="counts", action="store_const", const=_FOR_SEARCHES)
    parser.add_argument("--for-labelling", dest="counts", action="store_const", const=_FOR_LABELLING)
    arguments = parser.parse_args()
    for name, read in SETS.items():
        # The grocery set's photos come in bursts, so its own test split is used.
        later, generator = folders(arguments.sources / name, "test/*/*/*/*.jpg"), random.Random(0)
        for label, files in read(arguments.sources / name).items():
            files = generator.sample(files, len(files))
            tested = generator.sample(later[label], _TESTED) if later else files[_TRAINED:][:_TESTED]
            splits = {"train": files[:_TRAINED], "test": tested}
            if arguments.counts:
                splits = shared_out(files, arguments.counts) | ({"test": tested} if later else {})
            for split, chosen in splits.items():
                (folder := arguments.out / name / split / label).mkdir(parents=True)
                for file in chosen:
                    shutil.copyfile(file, folder / file.name)


if __name__ == "__main__":
    main()
