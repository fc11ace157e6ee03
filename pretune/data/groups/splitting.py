"""From image files to their groups, with as little decoding as the cache allows, and splits that divide none."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from pretune.cache import Cache, open_cache
from pretune.data.dataset import CHOSEN, SPLITS, Dataset, Example, Grouping, NearCopies, Placement
from pretune.data.decoding import Decoded, open_image
from pretune.data.draw import take_share, with_cut
from pretune.data.files import is_video
from pretune.data.inspection import DECODING_THREADS, Picture, decode_video, usual_range
from pretune.data.pixel_range import PixelRules
from pretune.errors import InputError, some
from pretune.process import memory_limit

if TYPE_CHECKING:
    from pretune.data.groups.sketch import Sketch

Steps = Callable[[str, int, int], None]
"""Is told what is being done, and to how many of how many."""

_BATCH = 128
_NEAR_COPIES = TypeAdapter(NearCopies)

_TESTED_ONE_IN = 5
_FEWEST_GROUPS, _MOST_BRIDGED = 3, 2
_MARK_LETTERS = 12
_AUGMENTED = re.compile(r"(?:^|/)(?P<source>[^/]+)\.rf\.[0-9a-f]{32}\.\w+$")  # as Roboflow exports them

_Digests = dict[str, str]
"""Of the images' files, by name."""


def digests_of(examples: Sequence[Example], steps: Steps) -> list[str]:
    """A file that cannot be read has an empty one. It is named as broken once the images are opened."""

    def digest(example: Example) -> str:
        try:
            return hashlib.sha256(example.read()).hexdigest()
        except (OSError, ValueError):
            return ""

    digests: list[str] = []
    with ThreadPoolExecutor(DECODING_THREADS) as pool:
        for first in range(0, len(examples), _BATCH):
            digests += pool.map(digest, examples[first : first + _BATCH])
            steps("Reading images", len(digests), len(examples))
    return digests


def near_copies_among(
    examples: Sequence[Example],
    digests: Sequence[str],
    known: NearCopies | None,
    steps: Steps,
    tested: Collection[str] = (),
) -> NearCopies:
    """What a search has found stays `known` while its images do, whatever another machine or release would find.

    `tested` has the digests of those that `find_near_copies` takes as such.
    """
    labelled = [(digest, example.label) for digest, example in zip(digests, examples, strict=True)]
    among = hashlib.sha256(json.dumps([*labelled, *sorted(tested)]).encode()).hexdigest()
    if known and known.among == among:
        return known
    with open_cache("pictures-v1-sketches", "sketches of images, for finding near-copies", must_keep=False) as cache:
        key = f"among {among}".encode()
        with suppress(ValueError):  # the cache lacks it, or its entry is damaged
            return _NEAR_COPIES.validate_json(cache.get(key) or b"")
        sketches = _sketches(examples, digests, cache, steps)
        found = NearCopies(among, *_linked(sketches, labelled, steps, tested))
        if all(sketches):  # else installing a decoder could change it
            cache.add([(key, _NEAR_COPIES.dump_json(found))])
        return found


def _linked(
    sketches: "list[Sketch | None]", files: list[tuple[str, int]], steps: Steps, tested: Collection[str]
) -> tuple[list[list[int]], list[int]]:
    """Of a class's equal files only the first is compared, so that they crowd out no others."""
    from pretune.data.groups.near_copies import find_near_copies

    equal = defaultdict[tuple[str, int], list[int]](list)
    for at, sketch in enumerate(sketches):
        if sketch:
            equal[files[at]].append(at)
    if not equal:
        return [], []
    distinct = [sketch for places in equal.values() if (sketch := sketches[places[0]])]
    labels, progress = [label for _, label in equal], partial(steps, "Comparing pairs")
    numbers, alike = find_near_copies(
        distinct, labels, progress, [at for at, (file, _) in enumerate(equal) if file in tested]
    )
    sets = defaultdict[int, list[int]](list)
    for number, places in zip(numbers.tolist(), equal.values(), strict=True):
        sets[number] += places
    return [places for places in sets.values() if places[1:]], alike


def _sketches(examples: Sequence[Example], digests: Sequence[str], cache: Cache, steps: Steps) -> "list[Sketch | None]":
    from pretune.data.groups.sketch import Sketch

    sketches: list[Sketch | None] = []
    make = partial(_sketch_of, memory=memory_limit())
    with ThreadPoolExecutor(DECODING_THREADS) as pool:
        for first in range(0, len(examples), _BATCH):
            steps("Looking for near-copies", first, len(examples))
            batch = range(first, min(first + _BATCH, len(examples)))
            found = {at: Sketch.from_bytes(cache.get(digests[at].encode()) or b"") for at in batch}
            lacking = [at for at in batch if not found[at]]
            made = dict(zip(lacking, pool.map(make, (examples[at] for at in lacking)), strict=True))
            cache.add((digests[at].encode(), each.to_bytes()) for at, each in made.items() if each and digests[at])
            sketches += (found | made).values()
    steps("Looking for near-copies", len(examples), len(examples))
    return sketches


def _sketch_of(example: Example, memory: int) -> "Sketch | None":
    """A broken image has none. A video is known by its middle frame, and a deep image by its pattern alone."""
    from pretune.data.groups.sketch import SIDE, Sketch

    try:
        file = example.read()
        if is_video(example.name):
            return Sketch.of(decode_video(file, 1)[0])
        image = open_image(file)
        if image.format in ("JPEG", "MPO"):
            image.draft(None, (2 * SIDE, 2 * SIDE))
        decoded = Decoded.of(image, memory=memory)
        if not decoded.extent:
            return Sketch.of(decoded.seen(PixelRules()))
        sketch = Sketch.of(decoded.seen(PixelRules(usual_range(decoded.deep_bands))))
    except MemoryError:
        raise
    except Exception:  # decoders raise nearly every type on a damaged file
        return None
    return replace(sketch, colours=0 * sketch.colours)


def groups_without_labels(
    pictures: Sequence[Picture], steps: Steps, *, near_copies: bool, tested: Collection[str] = ()
) -> list[int]:
    """Number the groups of some sound images, whose classes are unknown. They are compared as if they were of one."""
    examples = [replace(each.example, name=each.example.location, label=0) for each in pictures]
    order = sorted(range(len(pictures)), key=lambda at: _in_order(examples[at]))
    found = None
    if near_copies:
        originals = [replace(pictures[at].example, label=0) for at in order]
        found = near_copies_among(originals, [pictures[at].digest for at in order], None, steps, tested)
    sets = [[order[at] for at in places] for places in found.sets] + _of_one_source(examples) if found else []
    equal = defaultdict[object, list[int]](list)
    for at, picture in enumerate(pictures):
        for mark in filter(None, [(picture.pixels, picture.extent), picture.example.group]):
            equal[mark].append(at)
    from pretune.data.groups.near_copies import linked_sets

    pairs = [(places[0], at) for places in (*sets, *equal.values()) for at in places[1:]]
    return [*map(int, linked_sets(len(pictures), pairs))]


def split_by_groups(
    dataset: Dataset,
    data: str,
    grouping: Grouping,
    *,
    pooled: bool,
    earlier: Placement,
    steps: Steps,
    tested: Collection[str] = (),
) -> Dataset:
    """Return the data with its groups, and with any split that it lacked cut anew.

    If it is `pooled` for cross-validation, all but the test images are training images. `earlier` is where the same
    search has put the images before, and `tested` is the setting `test_images`.
    """
    seeks = grouping.near_copies and not (dataset.benchmark or dataset.keeps_splits)
    dataset = _uncut(replace(dataset, grouping=grouping), pooled=pooled)
    every = sorted((example for split in SPLITS for example in getattr(dataset, split)), key=_in_order)
    needs_digests = seeks or (pooled and dataset.cut)
    digests = dict(zip((each.name for each in every), digests_of(every, steps), strict=True)) if needs_digests else {}

    found = None
    if seeks:
        found = near_copies_among(every, [digests[each.name] for each in every], earlier.near_copies, steps)
    named = _folders_at(grouping.level, every, data) if grouping.level else [None] * len(every)
    group_of = _merged(every, named, found)
    splits = {split: [replace(each, group=group_of[each.name]) for each in getattr(dataset, split)] for split in SPLITS}
    dataset = replace(dataset, train=splits["train"], val=splits["val"], test=splits["test"])
    dataset = replace(dataset, placement=Placement(found), notes=[*dataset.notes, *_group_notes(dataset)])
    dataset = _without_shared(dataset, digests)
    dataset = replace(dataset, warnings=[*dataset.warnings, *_group_warnings(dataset, found)])
    if not pooled:
        return with_cut(dataset, dataset.cut)
    return _with_test_fifth(dataset, digests, earlier, {*tested}) if dataset.cut else dataset


def _uncut(dataset: Dataset, *, pooled: bool) -> Dataset:
    """Put back what was cut off before the groups were known."""
    splits = {split: getattr(dataset, split) for split in SPLITS}
    if pooled:
        splits["train"], splits["val"] = [*dataset.train, *dataset.val], []
    for split in dataset.cut if not pooled or "test" in dataset.cut else ():
        every = [*splits["train"], *splits[split]]
        splits["train"], splits[split] = sorted(every, key=lambda example: (example.label, example.name)), []
    dataset = replace(dataset, train=splits["train"], val=splits["val"], test=splits["test"])
    if not pooled:
        return dataset
    return replace(dataset, val_from_train=False, cut=[split for split in dataset.cut if split == "test"], pooled=True)


def _in_order(example: Example) -> tuple[int, list[str | int], str]:
    """By class, and then with frame 9 before frame 10."""
    pieces = re.split(r"([0-9]{1,18})", example.name)
    return example.label, [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], example.name


def _folders_at(level: int, examples: Sequence[Example], data: str) -> list[str | None]:
    """Return the name of the folder that each image is in, so many levels below the data's own."""
    top = Path(data) if Path(data).is_dir() else Path(data).parent

    def folder(example: Example) -> str | None:
        path = Path(example.location)
        folders = (path.relative_to(top) if path.is_relative_to(top) else PurePosixPath(example.name)).parts[:-1]
        return folders[level - 1] if len(folders) >= level else None

    names = [*map(folder, examples)]
    counting = f"Count from 1, for the folders directly inside {top}."
    if not any(names):
        raise InputError(
            f"group_level is {level}, but no image lies that deep. One is {examples[0].location}. {counting}"
        )
    if all(names) and len({*zip(names, (each.label for each in examples), strict=True)}) == len(
        {each.label for each in examples}
    ):
        found = some([*dict.fromkeys(filter(None, names))])
        raise InputError(
            f"With group_level {level}, each class lies in one group ({found}), so none could be scored. {counting}"
        )
    return names


def _merged(
    examples: Sequence[Example], folders: Sequence[str | None], found: NearCopies | None
) -> dict[str, str | None]:
    """Return each image's group by its name. Groups that share an image are one, which has its first image's name."""
    named = defaultdict[tuple[bool, str], list[int]](list)
    for at, (example, folder) in enumerate(zip(examples, folders, strict=True)):
        for is_folder, name in ((False, example.group), (True, folder)):
            if name:
                named[is_folder, name].append(at)

    def is_placeholder(places: list[int]) -> bool:
        """A black frame or a title card that many named groups have does not make them one."""
        return len({(examples[at].group, folders[at]) for at in places} - {(None, None)}) > _MOST_BRIDGED

    near_copies = filterfalse(is_placeholder, [*found.sets, *_of_one_source(examples)] if found else ())
    pairs = [(places[0], at) for places in (*named.values(), *near_copies) for at in places[1:]]
    if not pairs:
        return dict.fromkeys(example.name for example in examples)
    from pretune.data.groups.near_copies import linked_sets

    numbers = linked_sets(len(examples), pairs).tolist()
    sizes, firsts = Counter(numbers), dict[int, str]()
    return {
        example.name: firsts.setdefault(number, example.name) if sizes[number] > 1 else None
        for example, number in zip(examples, numbers, strict=True)
    }


def _of_one_source(examples: Sequence[Example]) -> list[list[int]]:
    """Return the places of the augmented copies whose names tell their source, however much they were changed."""
    sources = defaultdict[tuple[int, str], list[int]](list)
    for at, example in enumerate(examples):
        if name := _AUGMENTED.search(example.name):
            sources[example.label, name["source"]].append(at)
    return [*sources.values()]


def _group_notes(dataset: Dataset) -> Iterator[str]:
    members = defaultdict[str, list[str]](list)
    for example in (*dataset.train, *dataset.val, *dataset.test):
        if example.group:
            members[example.group].append(example.name)
    if members:
        largest, grouping = max(members.values(), key=len), dataset.grouping
        cause = "share a group with" if grouping.names_groups else "are near-copies of"
        groups = "1 group" if len(members) == 1 else f"{len(members):,} groups"
        yield (
            f"{sum(map(len, members.values())):,} images {cause} others, in {groups}. No group is divided between "
            f"training and scoring. The largest has {len(largest):,} images: {some(largest, 3)}."
        )


def _group_warnings(dataset: Dataset, found: NearCopies | None) -> Iterator[str]:
    if found and found.alike and not dataset.grouping.names_groups:
        yield (
            f"In these classes, nearly all the images resemble each other: "
            f"{some([dataset.classes[label] for label in found.alike])}. If each is one video or one shoot, the scores "
            "say little about new photos. Add others, and name the groups with group_level or columns.group."
        )
    sizes = Counter(example.label for example in dataset.train)
    groups = Counter(label for label, _ in {(each.label, each.group or each.name) for each in dataset.train})
    few = [label for label, count in sorted(groups.items()) if count < min(_FEWEST_GROUPS, sizes[label])]
    if few and (dataset.cut or dataset.pooled):
        listed = some([f"{dataset.classes[label]} ({groups[label]})" for label in few], 10)
        yield f"Classes with too few groups to train, validate and test on different ones: {listed}. Add other photos."


def _without_shared(dataset: Dataset, digests: _Digests) -> Dataset:
    """A group that the data's own splits share stays in the last of them. `select` deals with equal files."""
    later: dict[str | None, Example] = {}
    kept: dict[str, list[Example]] = {}
    lost, later_files = [], set[str | None]()
    for split in reversed(SPLITS):
        kept[split] = []
        for example in getattr(dataset, split):
            if example.group and example.group in later and digests.get(example.name, "") not in later_files:
                lost.append(f"{example.name} with {later[example.group].name}")
            else:
                kept[split].append(example)
        later = {example.group: example for example in kept[split]} | later
        later_files |= {digests.get(example.name) for example in kept[split]}
    if not lost:
        return dataset
    shared = "another image of their group" if dataset.grouping.names_groups else "a near-copy"
    warning = f"Images that are left out, since a later split has {shared}: {len(lost):,} ({some(lost, 3)})."
    if 2 * len(kept["train"]) < len(dataset.train):
        warning += (
            " That is most or all of the training images, so let pretune make the splits: put each class in one "
            "folder, or give a table with --set columns.split=none."
        )
    if dataset.train and not kept["train"]:
        raise InputError(warning)
    return replace(dataset, train=kept["train"], val=kept["val"], warnings=[*dataset.warnings, warning])


def _with_test_fifth(dataset: Dataset, digests: _Digests, earlier: Placement, given: set[str]) -> Dataset:
    """Neither a new name, nor a new label, nor a copy of an image moves it from training to testing."""
    members = defaultdict[str, list[Example]](list)
    for example in dataset.train:
        members[example.group or digests[example.name] or example.name].append(example)
    groups = [*members.values()]

    def is_chosen(group: list[Example]) -> bool:
        """Images that a model chose for labelling are no fair sample, so they are never tested."""
        return all(dataset.picked.get(example.name) == CHOSEN for example in group)

    def digest(group: list[Example]) -> str:
        return min(digests[example.name] for example in group)

    if any(example.name in given for example in dataset.train):
        tested = [group for group in groups if any(example.name in given for example in group)]
    elif dataset.grouping.stratify:
        groups.sort(key=lambda group: _mark(digest(group)))
        tested = _stratified_fifth(groups, _earlier_side(digests, earlier), is_chosen)
    else:
        tested = [group for group in groups if digest(group) and int(digest(group), 16) % _TESTED_ONE_IN == 0]
        tested = [*filterfalse(is_chosen, tested)]
    names = {example.name for group in tested for example in group}
    pool, test = ([each for each in dataset.train if (each.name in names) == is_tested] for is_tested in (False, True))

    def marks(examples: list[Example]) -> set[str]:
        return {_mark(text) for each in examples for text in (_stem(each), digests[each.name])}

    placement = replace(dataset.placement, trained=sorted({*earlier.trained, *marks(pool)}), tested=sorted(marks(test)))
    return replace(dataset, train=pool, test=test, placement=placement)


def _earlier_side(digests: _Digests, earlier: Placement) -> Callable[[Example], str | None]:
    """An image is known by its bytes, or if those are new, by its name in any format."""
    sides = dict.fromkeys(earlier.tested, "test") | dict.fromkeys(earlier.trained, "train")
    return lambda example: sides.get(_mark(digests[example.name])) or sides.get(_mark(_stem(example)))


def _stratified_fifth(
    groups: list[list[Example]], side_of: Callable[[Example], str | None], is_chosen: Callable[[list[Example]], bool]
) -> list[list[Example]]:
    """Each class keeps two groups, so that one can be trained on while a fold holds out the other."""
    sizes = Counter(example.label for group in groups for example in group)
    wanted = {label: max(1, round(size / _TESTED_ONE_IN)) for label, size in sizes.items()}
    sides = [{*map(side_of, group)} for group in groups]
    barred = {at for at, known in enumerate(sides) if "train" in known or is_chosen(groups[at])}
    first = [at for at, known in enumerate(sides) if "test" in known]
    return [
        groups[at] for at in take_share(groups, wanted, keeping=dict.fromkeys(sizes, 2), first=first, barred=barred)
    ]


def _stem(example: Example) -> str:
    return example.name.rpartition(".")[0] or example.name


def _mark(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:_MARK_LETTERS]
