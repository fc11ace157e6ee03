"""How the classes of some data relate to those that a prompt was learned with."""

from collections.abc import Mapping
from dataclasses import replace

from pretune.data.classes import Classes, arrange, base_first, plain
from pretune.data.dataset import Dataset
from pretune.data.whole_numbers import whole
from pretune.errors import some
from pretune.model.saved import Prompt


def match_classes(prompt: Prompt, dataset: Dataset, class_names: Mapping[str, str]) -> tuple[Dataset, Classes]:
    """Give the data's classes the words and the half that they had in the prompt. On unrelated data all are new.

    Data is related if all its classes are the prompt's, or if it has all the prompt's base classes. Unrelated data
    sets often share a name or a number by chance.
    """
    given = arrange(dataset.classes, class_names, "all", dataset.words).names
    # Another table may number the same classes otherwise.
    is_worded = bool({*map(plain, dataset.words.values())} & {*map(plain, prompt.names)})
    places = _places(prompt, given if is_worded else dataset.classes, given)
    base_count = len(prompt.classes["base"])
    if len(places) < len(given) and not set(range(base_count)) <= set(places.values()):
        places = {}

    own, names = list(dataset.classes), list(given)
    for label, place in places.items():
        if own[label] not in class_names and prompt.labels[place] != prompt.names[place]:
            names[label] = prompt.names[place]
    # A classifier is not excused its other answers. ImageNet-A and ImageNet-R are, by their definition.
    absent = sorted(set(range(len(prompt.names))) - set(places.values()))
    if absent and len(places) == len(given) and not dataset.benchmark:
        places |= dict(enumerate(absent, len(own)))
        own += [prompt.labels[place] for place in absent]
        names += [prompt.names[place] for place in absent]
        warning = (
            f"These classes of the prompt have no images here, and compete all the same: {some(names[len(given) :])}."
        )
        dataset = replace(dataset, classes=own, warnings=[*dataset.warnings, warning])
    return dataset, base_first(own, names, {label for label, place in places.items() if place < base_count})


def _places(prompt: Prompt, own: list[str], names: list[str]) -> dict[int, int]:
    """Return the place among the prompt's classes of each of the data's that it knows, by label or else by words."""
    exact = {label: place for place, label in enumerate(prompt.labels)}
    loose = {plain(whole(text)): place for texts in (prompt.labels, prompt.names) for place, text in enumerate(texts)}
    found = (
        exact.get(label, loose.get(plain(whole(label)), loose.get(plain(name))))
        for label, name in zip(own, names, strict=True)
    )
    return {label: place for label, place in enumerate(found) if place is not None}
