"""What is wrong with a selection of images, in words. Errors stop a run; warnings do not."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from pretune.data.classes import Classes
from pretune.data.draw import Shots
from pretune.data.inspection import Picture, faults, remedy_for
from pretune.data.pixel_range import EACH, Extent, PixelRules, range_text
from pretune.data.selection import Selection
from pretune.data.validation import Validation
from pretune.errors import bullets, some

_EACH_ITS_OWN = (
    "Each image of more than 8 bits is scaled on its own, as in the release that began this, so equal values may look "
    "different. A new search or training gives all the images one range."
)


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
