"""The images that a run uses: drawn, opened, and with no picture in two splits. Errors in them stop a run."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from pretune.data.classes import Classes
from pretune.data.dataset import SPLITS, Dataset, Example
from pretune.data.draw import Shots, by_label
from pretune.data.inspection import Picture, Progress, faults, inspect, range_of, remedy_for
from pretune.data.pixel_range import EACH, USUAL_RULES, Extent, PixelRange, PixelRules, range_text
from pretune.data.validation import Validation
from pretune.errors import InputError, bullets, some

_EACH_ITS_OWN = (
    "Each image of more than 8 bits is scaled on its own, as in the release that began this, so equal values may look "
    "different. A new search or training gives all the images one range."
)


@dataclass(frozen=True)
class Selection:
    """The pictures that a run uses, of all the classes and in drawn order. Their labels are places in `classes`."""

    dataset: Dataset
    classes: Classes
    train: list[Picture]
    val: list[Picture]
    test: list[Picture]
    broken: list[Picture]
    """Unless they are skipped, these are in their splits too."""
    skipped: int
    copies: list[tuple[Picture, Picture]]
    """Pictures that a later split has too, each with its twin there. Only a benchmark keeps them."""
    pixels: PixelRules = USUAL_RULES
    unlabelled: Sequence[Picture] = ()
    """Those of the setting of that name that may be learned from."""

    @property
    def pictures(self) -> list[Picture]:
        return [*self.train, *self.val, *self.test]

    @property
    def shots(self) -> list[Picture]:
        """The pictures that are trained on."""
        return [picture for picture in self.train if picture.example.label < self.classes.base_count]

    @property
    def validated(self) -> list[Picture]:
        return self.shots if self.dataset.pooled else self.val

    @property
    def spare(self) -> list[Picture]:
        """The test images, if a classifier takes them in once it is scored: when pretune cut them off itself."""
        dataset = self.dataset
        has_every_shot = len(self.train) + len(self.copies) + self.skipped >= len(dataset.train)
        return self.test if dataset.pooled and dataset.cut and has_every_shot else []

    @property
    def published(self) -> bool:
        """Whether scores on the test images compare with the papers'."""
        whole = len(self.test) == len(self.dataset.test) and not self.skipped
        return self.dataset.published and whole and self.classes.as_published

    @property
    def groups_of_shots(self) -> int:
        return len({*group_numbers(self.shots)})

    def counts(self, split: str) -> Counter[int]:
        return Counter(picture.example.label for picture in getattr(self, split))

    def fingerprint(self) -> str:
        """Return a hash of the class names and of every image's bytes, label and split, wherever they lie."""
        splits = [[(each.digest, each.example.label) for each in part] for part in (self.shots, self.val, self.test)]
        # Images that are not drawn have a say in the range.
        scale = self.pixels.pixel_range
        ranges = [[*map(float, scale)]] if isinstance(scale, tuple) else []
        used = [*self.shots, *self.val, *self.test]
        groups = [group_numbers(used)] if any(picture.example.group for picture in used) else []
        unlabelled = [[each.digest for each in self.unlabelled]] if self.unlabelled else []
        content = json.dumps([self.classes.names, splits, *ranges, *groups, *unlabelled])
        return hashlib.sha256(content.encode()).hexdigest()[:16]


def group_numbers(pictures: Sequence[Picture]) -> list[int]:
    """Number their groups as they first appear. A picture without a group forms one with its exact copies."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(each.example.group or (each.pixels, each.extent), len(numbers)) for each in pictures]


def differing_splits(draws: Sequence[Selection]) -> Iterator[str]:
    """Yield those of `train` and `val` for which some draws use other images, rather than the same in another order."""
    for split, drawn in (("train", [each.shots for each in draws]), ("val", [each.val for each in draws])):
        if len({frozenset(picture.digest for picture in pictures) for pictures in drawn}) > 1:
            yield split


def select(
    dataset: Dataset,
    drawn: Dataset,
    classes: Classes,
    *,
    skip_broken: bool,
    progress: Progress,
    pixels: PixelRules = USUAL_RULES,
    opened: dict[Example, Picture] | None = None,
) -> Selection:
    """Open the drawn images. Each that is left out is replaced by an undrawn one of its class, if there is one.

    A picture stays in the last split that has it, so that the test images never depend on the draw.
    Several draws can share `opened`, so that no image is read twice. Unless it is given, the pixel range is measured.
    """
    places = {label: place for place, label in enumerate(classes.labels)}
    spares = _Spares(dataset, drawn)
    kept: dict[str, list[Picture]] = {split: [] for split in SPLITS}
    broken, copies, known = [], [], {} if opened is None else opened
    later: dict[Hashable, Picture] = {}
    total, done = sum(len(getattr(drawn, split)) for split in SPLITS), 0

    def report(count: int, _: int) -> None:
        progress(min(done + count, total - 1), total)

    for split in reversed(SPLITS):
        wanted: list[Example] = getattr(drawn, split)
        while wanted:
            lost = []
            unread = [example for example in wanted if example not in known]
            placed = [replace(example, label=places[example.label]) for example in unread]
            # Only the search for near-copies would find a lossless copy of a JPEG that was decoded smaller.
            pictures = inspect(placed, report, quick_jpeg=pixels.quick_jpeg and dataset.grouping.near_copies)
            known.update(zip(unread, pictures, strict=True))
            for picture in map(known.__getitem__, wanted):
                twin = later.get(picture.likeness(pixels))
                if picture.fault:
                    broken.append(picture)
                elif twin:
                    copies.append((picture, twin))
                left_out = skip_broken if picture.fault else twin is not None and not dataset.benchmark
                if left_out:
                    lost.append(classes.labels[picture.example.label])
                else:
                    kept[split].append(picture)
            done += len(wanted)
            wanted = spares.take(split, lost)
        later |= {picture.likeness(pixels): picture for picture in kept[split]}
    progress(total, total)
    skipped = len(broken) if skip_broken else 0
    selection = Selection(dataset, classes, kept["train"], kept["val"], kept["test"], broken, skipped, copies, pixels)
    scale = pixels.pixel_range or _measured_range(selection, progress)
    # Infrared may reach its highest value in a few images, which would then pass for transparent.
    bands = Counter(picture.fourth_band for picture in selection.train)
    is_infrared = pixels.fourth_band == "auto" and bands["other"] > bands["alpha"]
    fourth_band = "ignore" if is_infrared else pixels.fourth_band
    return replace(selection, pixels=replace(pixels, pixel_range=scale, fourth_band=fourth_band))


def _measured_range(selection: Selection, progress: Progress) -> PixelRange | None:
    """All the training images decide, drawn or not, so that neither the seed nor a test image has a say."""

    def deep(pictures: list[Picture]) -> list[Picture]:
        return [picture for picture in pictures if selection.pixels.scaled([picture.extent])]

    if not (drawn := deep(selection.pictures)):
        return None
    deciding = deep(inspect(selection.dataset.train, progress)) or drawn
    is_real = any(picture.extent and picture.extent.is_real for picture in deciding)
    return range_of([picture.usual_range for picture in deciding if picture.usual_range], is_real=is_real)


class _Spares:
    """The undrawn images of each class, which replace drawn ones that are left out."""

    def __init__(self, dataset: Dataset, drawn: Dataset) -> None:
        self._dataset, self._drawn = dataset, drawn
        self._pools: dict[str, dict[int, Iterator[Example]]] = {}

    def take(self, split: str, labels: Sequence[int]) -> list[Example]:
        pool = "train" if split == "val" and self._dataset.val_from_train else split
        if labels and pool not in self._pools:
            taken = {example.name for each in SPLITS for example in getattr(self._drawn, each)}
            left = by_label([example for example in getattr(self._dataset, pool) if example.name not in taken])
            self._pools[pool] = {label: iter(group) for label, group in left.items()}
        return [spare for label in labels if (spare := next(self._pools[pool].get(label, iter(())), None))]


@dataclass(frozen=True)
class DataCheck:
    """The images that some settings select, and all that is wrong with them."""

    selection: Selection
    errors: list[str]
    warnings: list[str]
    notes: list[str]

    def accepted(self, note: Callable[[str], None]) -> Selection:
        """Pass on what the user should know, and refuse images that cannot be used."""
        for text in (*self.notes, *self.warnings):
            note(text)
        if self.errors:
            raise InputError("\n".join(self.errors))
        return self.selection


def broken_errors(selection: Selection) -> Iterator[str]:
    broken = selection.broken
    if not broken:
        return
    if all(each.fault for each in selection.pictures) and not broken[0].has_remedy:
        remedy = (
            "'pretune data NAME --download' fetches a benchmark's, or says where to get them."
            if selection.dataset.benchmark
            else "Put them there. Paths in a table or a split file start beside that file, or in one folder there."
        )
        yield f"None of the images can be read, starting with {faults(broken)[0]}. {remedy}"
    elif not selection.skipped or not selection.pictures:
        yield (
            f"These images cannot be read. {remedy_for(broken)}, or leave them out with --set skip_broken=true:"
            + bullets(faults(broken), len(broken))
        )


def image_warnings(selection: Selection) -> Iterator[str]:
    yield from selection.dataset.warnings
    if selection.skipped:
        yield f"Broken images left out: {selection.skipped}.{bullets(faults(selection.broken))}"
    if selection.copies:
        pairs = some([f"{copy.example.name} = {twin.example.name}" for copy, twin in selection.copies], 3)
        fate = "kept as published" if selection.dataset.benchmark else "kept only in the later one"
        yield f"Pictures that are in two splits, and {fate}: {len(selection.copies)} ({pairs})."
    yield from clipping_warnings([picture.extent for picture in selection.pictures], selection.pixels)
    by_pixels: dict[Hashable, dict[int, Picture]] = defaultdict(dict)
    for picture in (*selection.pictures, *(copy for copy, _ in selection.copies)):
        if not picture.fault:
            by_pixels[picture.likeness(selection.pixels)][picture.example.label] = picture
    if disputed := [list(group.values())[:2] for group in by_pixels.values() if len(group) > 1]:
        pairs = some([f"{one.example.name} = {other.example.name}" for one, other in disputed], 3)
        yield f"Pictures that are in two classes: {len(disputed)} ({pairs})."


def scale_notes(selection: Selection) -> Iterator[str]:
    rules, pictures = selection.pixels, selection.pictures
    scale, any_deep = rules.pixel_range, rules.scaled(picture.extent for picture in pictures)
    if isinstance(scale, tuple) and any_deep:
        yield f"Images of more than 8 bits are read from {range_text(scale)}. pixel_range sets this."
    elif isinstance(scale, tuple):
        yield "The pixel range applies to none of these images: it is for those of more than 8 bits."
    elif any_deep and scale == EACH:
        yield _EACH_ITS_OWN
    if count := sum(rules.ignores(picture.fourth_band) for picture in pictures):
        yield (
            f"Images whose fourth band is not taken for transparency: {count:,}. Their first three bands are read as "
            "they are. If that band is transparency after all, use --set fourth_band=alpha."
        )


def clipping_warnings(extents: Iterable[Extent | None], rules: PixelRules) -> Iterator[str]:
    scale = rules.pixel_range
    if clipped := [extent for extent in rules.scaled(extents) if extent.is_clipped_by(scale)]:
        low, high = min(each.low for each in clipped), max(each.high for each in clipped)
        yield (
            f"Images with pixels outside the range of {range_text(clipped[0].range_under(scale))}: {len(clipped)}. "
            f"They span {low:g} to {high:g}, and are clipped. If that loses what matters, set a wider pixel_range."
        )


def unlabelled_warnings(extents: Iterable[Extent | None], rules: PixelRules) -> Iterator[str]:
    """Of images that a prompt is to classify. They have no say in the range, or each would sway the others' labels."""
    deep, scale = rules.scaled(extents), rules.pixel_range
    if deep and scale == EACH:
        yield _EACH_ITS_OWN
    if deep and scale is None:
        yield (
            f"The prompt knows only images of 8 bits, so deeper ones are read from "
            f"{range_text(deep[0].range_under(None))}. For another range, train it with --set pixel_range=[LOW,HIGH]."
        )
    yield from clipping_warnings(deep, rules)


def training_errors(selection: Selection, validation: Validation) -> Iterator[str]:
    if not selection.dataset.train:
        yield "The data has no training images. Train on other data, and give this to pretune evaluate."
    elif not selection.shots:
        yield "No base class has a training image. Add some, or choose other base_classes."
    else:
        yield from validation.errors(selection)


def training_warnings(selection: Selection, shots: Shots) -> Iterator[str]:
    classes, trained = selection.classes, selection.counts("train")
    if not selection.dataset.train:
        return
    least = 1 if shots == "all" else shots
    if short := [f"{name} ({trained[label]})" for label, name in enumerate(classes.base) if trained[label] < least]:
        lack = "no training image" if least == 1 else f"fewer than {least} shots"
        yield f"Classes with {lack}: {some(short, 10)}."
    titles = {"test": "test"} if selection.dataset.pooled else {"val": "validation", "test": "test"}
    for split, title in titles.items():
        counts = selection.counts(split)
        if absent := [name for label, name in enumerate(classes.names) if not counts[label]]:
            yield f"Classes with no {title} image: {some(absent, 10)}."
    yield from half_warnings(classes)


def half_warnings(classes: Classes) -> Iterator[str]:
    for half, names in (("base", classes.base), ("new", classes.new)):
        if len(names) == 1:
            yield (
                f"The {half} half has one class, and so scores 100 whatever the prompt. "
                "H needs two classes in each half, and base_classes: all needs no halves."
            )
